//! The server's end of a connection of hipobj-rc-v3.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::net::SocketAddrAny;

use crate::cm_id::{CmId, connection_parameters};
use crate::device::Device;
use crate::error::{Error, check};
use crate::queue_pair::{ACK_TIMEOUT, QueuePair};
use crate::sys::{self, cm};

const RESOLVE_TIMEOUT_MS: i32 = 2000;

/// A connection on its way, or made.
///
/// It takes three steps: the address, the route, and the connection itself. Each step has a `start_` method and a
/// `finish_` method. Between those two, the caller waits until [`Dialled::has_event`], by the descriptor.
pub struct Dialled {
    /// Declared first, since it must go before the id. It is there from the third step on.
    queue_pair: Option<QueuePair>,
    id: CmId,
}

impl Dialled {
    /// Starts to find the peer's address. The kernel's routes choose the device.
    pub fn start_address(peer: SocketAddr) -> Result<Self, Error> {
        let id = CmId::new()?;
        let mut peer = SocketAddrAny::from(peer);
        let peer = peer.as_mut_ptr().cast();
        // SAFETY: the id exists, and the address is a local that is only read.
        let result = unsafe { (cm().rdma_resolve_addr)(id.raw.as_ptr(), null_mut(), peer, RESOLVE_TIMEOUT_MS) };
        check("rdma_resolve_addr", result)?;
        Ok(Self { queue_pair: None, id })
    }

    pub fn finish_address(&mut self) -> Result<(), Error> {
        self.take_event(sys::RDMA_CM_EVENT_ADDR_RESOLVED)
    }

    /// Whether this is the device that the first step has chosen.
    pub fn is_on(&self, device: &Device) -> bool {
        self.id.is_on(device)
    }

    pub fn start_route(&mut self, traffic_class: u8) -> Result<(), Error> {
        self.id.set_option(sys::RDMA_OPTION_ID_TOS, traffic_class)?;
        self.id.set_option(sys::RDMA_OPTION_ID_ACK_TIMEOUT, ACK_TIMEOUT)?;
        // SAFETY: the id exists.
        let result = unsafe { (cm().rdma_resolve_route)(self.id.raw.as_ptr(), RESOLVE_TIMEOUT_MS) };
        check("rdma_resolve_route", result)
    }

    pub fn finish_route(&mut self) -> Result<(), Error> {
        self.take_event(sys::RDMA_CM_EVENT_ROUTE_RESOLVED)
    }

    /// Makes the queue pair, which blocks, and asks the peer to accept it.
    pub fn start_connection(&mut self, device: &Arc<Device>) -> Result<(), Error> {
        self.queue_pair = Some(self.id.create_queue_pair(device)?);
        // Only this end starts READs.
        let mut parameters = connection_parameters();
        parameters.initiator_depth = device.read_depth;
        // SAFETY: the id exists, and the parameters are a local.
        let result = unsafe { (cm().rdma_connect)(self.id.raw.as_ptr(), &raw mut parameters) };
        check("rdma_connect", result)
    }

    /// Reads the peer's answer. This blocks, because the library then takes the queue pair through its states.
    pub fn finish_connection(&mut self) -> Result<(), Error> {
        self.take_event(sys::RDMA_CM_EVENT_ESTABLISHED)
    }

    fn take_event(&self, expected: u32) -> Result<(), Error> {
        let event = self.id.channel.next_event();
        let event = event.map_err(Error::of_call("rdma_get_cm_event"))?;
        if event.kind == expected {
            return Ok(());
        }
        Err(Error::Connect {
            event: event.name(),
            status: event.status,
        })
    }

    pub fn has_event(&self) -> bool {
        self.id.channel.has_event()
    }

    /// Whether a connection that was made still stands. Any event means that it has ended.
    pub fn is_alive(&self) -> bool {
        !self.has_event()
    }

    #[inline]
    pub fn queue_pair(&mut self) -> &mut QueuePair {
        self.queue_pair.as_mut().expect("the connection has been made")
    }
}

impl AsFd for Dialled {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.channel.as_fd()
    }
}
