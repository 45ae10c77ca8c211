//! The RDMA connection manager's ids, which are like sockets, and the channels on which their events arrive.
//!
//! Invariants:
//! - An event is acknowledged as soon as it is read, because destroying an id waits for that.
//! - An id's queue pair is dropped before the id, and no event is read in between.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::device::Device;
use crate::error::{Error, check, created};
use crate::queue_pair::{QueuePair, RETRIES};
use crate::sys::{self, cm};

pub(crate) struct Event {
    pub kind: u32,
    pub status: i32,
    pub id: *mut sys::rdma_cm_id,
    /// In a connection request: how many READs the peer wants to have outstanding.
    pub peer_read_depth: u8,
}

impl Event {
    pub fn name(&self) -> String {
        // SAFETY: the call returns a static string for any value.
        let name = unsafe { CStr::from_ptr((cm().rdma_event_str)(self.kind).cast()) };
        name.to_string_lossy().into_owned()
    }
}

/// Its descriptor is readable while it has an event, and never blocks.
pub(crate) struct EventChannel(NonNull<sys::rdma_event_channel>);

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for EventChannel {}
// SAFETY: as above.
unsafe impl Sync for EventChannel {}

impl EventChannel {
    fn new() -> Result<Arc<Self>, Error> {
        // SAFETY: the call takes no arguments.
        let raw = unsafe { (cm().rdma_create_event_channel)() };
        let channel = Self(created("rdma_create_event_channel", raw)?);
        rustix::io::ioctl_fionbio(&channel, true).map_err(Error::of_call("ioctl"))?;
        Ok(Arc::new(channel))
    }

    pub fn has_event(&self) -> bool {
        let no_wait = Timespec::default();
        let ready = poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&no_wait));
        ready.is_ok_and(|count| count > 0)
    }

    pub fn next_event(&self) -> io::Result<Event> {
        let mut raw = null_mut();
        // SAFETY: the channel is open, and the output is a local.
        if unsafe { (cm().rdma_get_cm_event)(self.0.as_ptr(), &raw mut raw) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the event is valid until it is acknowledged.
        let event = unsafe { *raw };
        // SAFETY: the event has been taken, and is acknowledged once.
        unsafe { (cm().rdma_ack_cm_event)(raw) };
        Ok(Event {
            kind: event.event,
            status: event.status,
            id: event.id,
            // The library has already put the request's parameters as the answering side sees them.
            peer_read_depth: event.param_conn.responder_resources,
        })
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: each of the channel's ids held it, and is gone.
        unsafe { (cm().rdma_destroy_event_channel)(self.0.as_ptr()) };
    }
}

/// Dropping an id ends its connection, or rejects the request for one.
pub(crate) struct CmId {
    pub raw: NonNull<sys::rdma_cm_id>,
    pub channel: Arc<EventChannel>,
}

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for CmId {}

impl CmId {
    /// Makes an id with a channel of its own.
    pub fn new() -> Result<Self, Error> {
        let channel = EventChannel::new()?;
        let mut raw = null_mut();
        // SAFETY: the channel is open, and the output is a local.
        let result = unsafe { (cm().rdma_create_id)(channel.0.as_ptr(), &raw mut raw, null_mut(), sys::RDMA_PS_TCP) };
        check("rdma_create_id", result)?;
        let raw = created("rdma_create_id", raw)?;
        Ok(Self { raw, channel })
    }

    pub fn is_on(&self, device: &Device) -> bool {
        // SAFETY: the id exists until it is dropped.
        let id = unsafe { self.raw.as_ref() };
        id.verbs == device.context.as_ptr() && id.port_num == device.port
    }

    /// Sets one of the options whose value is a byte.
    pub fn set_option(&self, option: c_int, mut value: u8) -> Result<(), Error> {
        let value = (&raw mut value).cast();
        // SAFETY: the id exists, and the value is a local of one byte.
        let result = unsafe { (cm().rdma_set_option)(self.raw.as_ptr(), sys::RDMA_OPTION_ID, option, value, 1) };
        check("rdma_set_option", result)
    }

    pub fn create_queue_pair(&self, device: &Arc<Device>) -> Result<QueuePair, Error> {
        QueuePair::create_with(device, |attributes| {
            // SAFETY: the id exists, and the library checks that the domain is of the id's device.
            let result = unsafe { (cm().rdma_create_qp_ex)(self.raw.as_ptr(), attributes) };
            check("rdma_create_qp_ex", result)?;
            // SAFETY: the id exists.
            created("rdma_create_qp_ex", unsafe { self.raw.as_ref() }.qp)
        })
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: the id's events have been acknowledged, and it is not used again.
        unsafe { (cm().rdma_destroy_id)(self.raw.as_ptr()) };
    }
}

/// The parameters of a connection's end that neither starts READs nor answers any.
pub(crate) fn connection_parameters() -> sys::rdma_conn_param {
    sys::rdma_conn_param {
        retry_count: RETRIES,
        rnr_retry_count: RETRIES,
        ..Default::default()
    }
}
