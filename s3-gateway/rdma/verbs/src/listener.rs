//! The client's end of hipobj-rc-v3.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::net::SocketAddrAny;

use crate::cm_id::{CmId, Event, connection_parameters};
use crate::device::Device;
use crate::error::{Error, check};
use crate::queue_pair::QueuePair;
use crate::sys::{self, cm};

const BACKLOG: i32 = 128;
const CONNECTIONS_MAX: usize = 1024;

struct Connection {
    /// Declared first, since it must go before the id.
    _queue_pair: QueuePair,
    _id: CmId,
}

/// Accepts connections through which peers reach the device's registered memory. It posts nothing itself.
pub struct Listener {
    /// By the address of each connection's id, which is how events name it.
    connections: HashMap<usize, Connection>,
    id: CmId,
    device: Arc<Device>,
    pub address: SocketAddr,
}

impl Listener {
    /// Listens on an address. Port 0 takes any port that is free.
    pub fn bind(device: &Arc<Device>, mut address: SocketAddr) -> Result<Self, Error> {
        let id = CmId::new()?;
        let mut raw_address = SocketAddrAny::from(address);
        // SAFETY: the id exists, and the address is a local that is only read.
        let result = unsafe { (cm().rdma_bind_addr)(id.raw.as_ptr(), raw_address.as_mut_ptr().cast()) };
        check("rdma_bind_addr", result)?;
        // SAFETY: the id exists.
        let result = unsafe { (cm().rdma_listen)(id.raw.as_ptr(), BACKLOG) };
        check("rdma_listen", result)?;
        // SAFETY: the id exists.
        let port = unsafe { (cm().rdma_get_src_port)(id.raw.as_ptr()) };
        address.set_port(u16::from_be(port));
        Ok(Self {
            connections: HashMap::new(),
            id,
            device: device.clone(),
            address,
        })
    }

    /// Accepts new connections, and forgets those that have ended. Call this when the descriptor is readable.
    pub fn handle_events(&mut self) {
        while let Ok(event) = self.id.channel.next_event() {
            match event.kind {
                sys::RDMA_CM_EVENT_CONNECT_REQUEST => {
                    if let Err(error) = self.accept(&event) {
                        log::warn!("could not accept an RDMA connection: {error}");
                    }
                }
                sys::RDMA_CM_EVENT_ESTABLISHED => {}
                _ => {
                    self.connections.remove(&event.id.addr());
                }
            }
        }
    }

    /// On an error the request's id is dropped, which rejects the request.
    fn accept(&mut self, request: &Event) -> Result<(), Error> {
        let id = CmId {
            raw: NonNull::new(request.id).expect("a connection request has an id"),
            channel: self.id.channel.clone(),
        };
        if self.connections.len() >= CONNECTIONS_MAX {
            let cause = io::Error::other("there are too many connections");
            return Err(Error::of_call("rdma_accept")(cause));
        }
        let queue_pair = id.create_queue_pair(&self.device)?;

        let mut parameters = connection_parameters();
        parameters.responder_resources = request.peer_read_depth.clamp(1, self.device.read_depth);
        // SAFETY: the id exists, and the parameters are a local.
        let result = unsafe { (cm().rdma_accept)(id.raw.as_ptr(), &raw mut parameters) };
        check("rdma_accept", result)?;

        let connection = Connection {
            _queue_pair: queue_pair,
            _id: id,
        };
        self.connections.insert(request.id.addr(), connection);
        Ok(())
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.channel.as_fd()
    }
}
