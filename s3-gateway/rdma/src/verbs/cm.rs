//! Connections made by the RDMA connection manager: the server dials, and the client listens.

use std::collections::HashMap;
use std::ffi::CStr;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use kantele_runtime::{Async, Direction};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketAddrAny;

use super::queue_pair::{ACK_TIMEOUT, RETRIES};
use super::sys::{self, cm};
use super::{Device, QueuePair, check, created};
use crate::Error;

const RESOLVE_TIMEOUT_MS: i32 = 2000;
const BACKLOG: i32 = 128;
const ACCEPTED_MAX: usize = 1024;

struct Event {
    kind: sys::rdma_cm_event_type,
    status: i32,
    id: *mut sys::rdma_cm_id,
    /// What a connection request asks for, as the answering side must put it.
    read_depths: (u8, u8),
}

struct EventChannel(NonNull<sys::rdma_event_channel>);

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for EventChannel {}
// SAFETY: as above.
unsafe impl Sync for EventChannel {}

impl EventChannel {
    fn new() -> Result<Arc<Self>, Error> {
        // SAFETY: it takes no arguments.
        let this = Self(created("rdma_create_event_channel", unsafe {
            cm().rdma_create_event_channel()
        })?);
        rustix::io::ioctl_fionbio(&this, true).map_err(|cause| Error::Call {
            call: "ioctl",
            cause: cause.into(),
        })?;
        Ok(Arc::new(this))
    }

    fn has_event(&self) -> bool {
        poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Acknowledges at once, because destroying an id waits for that.
    fn next(&self) -> io::Result<Event> {
        let mut raw = null_mut();
        // SAFETY: the channel is open, and the event is read only between being taken and being acknowledged.
        unsafe {
            if cm().rdma_get_cm_event(self.0.as_ptr(), &raw mut raw) != 0 {
                return Err(io::Error::last_os_error());
            }
            let read_depths = ((*raw).param.conn.responder_resources, (*raw).param.conn.initiator_depth);
            let event = Event {
                kind: (*raw).event,
                status: (*raw).status,
                id: (*raw).id,
                read_depths,
            };
            cm().rdma_ack_cm_event(raw);
            Ok(event)
        }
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
        // SAFETY: each of its ids held it, and is gone.
        unsafe { cm().rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

/// Dropping it disconnects. Its queue pair must be dropped first, and no event may be read in between.
struct Id {
    raw: NonNull<sys::rdma_cm_id>,
    channel: Arc<EventChannel>,
}

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for Id {}

impl Id {
    fn new() -> Result<Self, Error> {
        let (channel, mut raw) = (EventChannel::new()?, null_mut());
        // SAFETY: the channel is open, and the output is a local.
        check("rdma_create_id", unsafe {
            cm().rdma_create_id(channel.0.as_ptr(), &raw mut raw, null_mut(), sys::RDMA_PS_TCP)
        })?;
        Ok(Self {
            raw: created("rdma_create_id", raw)?,
            channel,
        })
    }

    fn is_on(&self, device: &Device) -> bool {
        // SAFETY: it exists until dropped.
        let id = unsafe { self.raw.as_ref() };
        id.verbs == device.context.as_ptr() && id.port_num == device.port
    }

    fn set_option(&self, option: u32, mut value: u8) -> Result<(), Error> {
        let (level, option) = (sys::RDMA_OPTION_ID.cast_signed(), option.cast_signed());
        // SAFETY: the options that are set here take one byte.
        check("rdma_set_option", unsafe {
            cm().rdma_set_option(self.raw.as_ptr(), level, option, (&raw mut value).cast(), 1)
        })
    }

    fn create_queue_pair(&self, device: &Arc<Device>) -> Result<QueuePair, Error> {
        QueuePair::with(device, |attributes| {
            // SAFETY: the id exists, and the library checks that the domain is of the id's device.
            check("rdma_create_qp_ex", unsafe {
                cm().rdma_create_qp_ex(self.raw.as_ptr(), attributes)
            })?;
            // SAFETY: as above.
            created("rdma_create_qp_ex", unsafe { self.raw.as_ref() }.qp)
        })
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: its events have been acknowledged, and it is not used again.
        unsafe { cm().rdma_destroy_id(self.raw.as_ptr()) };
    }
}

fn parameters((responder_resources, initiator_depth): (u8, u8)) -> sys::rdma_conn_param {
    sys::rdma_conn_param {
        responder_resources,
        initiator_depth,
        retry_count: RETRIES,
        rnr_retry_count: RETRIES,
        ..Default::default()
    }
}

/// A connection on its way, or made. Its steps are the methods from `resolve` to `establish`, in their order.
pub struct Dialled {
    queue_pair: Option<QueuePair>,
    id: Id,
}

impl Dialled {
    /// Finds the way to a peer. The kernel's routes choose the device.
    pub async fn resolve(peer: SocketAddr) -> Result<Self, Error> {
        let (this, mut peer) = (
            Self {
                queue_pair: None,
                id: Id::new()?,
            },
            SocketAddrAny::from(peer),
        );
        // SAFETY: the id exists, and the address is a local that is only read.
        let result = unsafe {
            cm().rdma_resolve_addr(
                this.id.raw.as_ptr(),
                null_mut(),
                peer.as_mut_ptr().cast(),
                RESOLVE_TIMEOUT_MS,
            )
        };
        check("rdma_resolve_addr", result)?;
        this.answered().await?;
        this.take_event(sys::RDMA_CM_EVENT_ADDR_RESOLVED)?;
        Ok(this)
    }

    pub fn is_on(&self, device: &Device) -> bool {
        self.id.is_on(device)
    }

    pub async fn resolve_route(&mut self, traffic_class: u8) -> Result<(), Error> {
        self.id.set_option(sys::RDMA_OPTION_ID_TOS, traffic_class)?;
        self.id.set_option(sys::RDMA_OPTION_ID_ACK_TIMEOUT, ACK_TIMEOUT)?;
        // SAFETY: the id exists.
        check("rdma_resolve_route", unsafe {
            cm().rdma_resolve_route(self.id.raw.as_ptr(), RESOLVE_TIMEOUT_MS)
        })?;
        self.answered().await?;
        self.take_event(sys::RDMA_CM_EVENT_ROUTE_RESOLVED)
    }

    /// Makes the queue pair, which blocks, and asks the peer to accept it.
    pub fn request(&mut self, device: &Arc<Device>) -> Result<(), Error> {
        self.queue_pair = Some(self.id.create_queue_pair(device)?);
        // The client starts no reads.
        let mut parameters = parameters((0, device.read_depth));
        // SAFETY: the id exists, and the parameters are a local.
        check("rdma_connect", unsafe {
            cm().rdma_connect(self.id.raw.as_ptr(), &raw mut parameters)
        })
    }

    /// Waits for the event that ends the step before, and leaves it unread.
    pub async fn answered(&self) -> Result<(), Error> {
        let failed = |cause| Error::Call {
            call: "epoll_ctl",
            cause,
        };
        let channel = Async::new(&*self.id.channel).map_err(failed)?;
        let readable = channel.io(Direction::Read, |channel| match channel.has_event() {
            true => Ok(()),
            false => Err(io::ErrorKind::WouldBlock.into()),
        });
        readable.await.map_err(failed)
    }

    /// Reads the peer's answer. This blocks, because the library then takes the queue pair through its states.
    pub fn establish(&mut self) -> Result<(), Error> {
        self.take_event(sys::RDMA_CM_EVENT_ESTABLISHED)
    }

    fn take_event(&self, expected: sys::rdma_cm_event_type) -> Result<(), Error> {
        let event = self.id.channel.next().map_err(|cause| Error::Call {
            call: "rdma_get_cm_event",
            cause,
        })?;
        // SAFETY: it returns a static string for any value.
        let name = || {
            unsafe { CStr::from_ptr(cm().rdma_event_str(event.kind)) }
                .to_string_lossy()
                .into_owned()
        };
        if event.kind == expected {
            Ok(())
        } else {
            Err(Error::Connect {
                event: name(),
                status: event.status,
            })
        }
    }

    /// Any event on an established connection means that it has ended.
    pub fn is_alive(&self) -> bool {
        !self.id.channel.has_event()
    }

    pub fn queue_pair(&mut self) -> &mut QueuePair {
        self.queue_pair.as_mut().expect("it has been connected")
    }
}

/// Accepts connections through which peers reach the device's registered memory. It posts nothing itself.
pub struct Listener {
    accepted: HashMap<usize, (QueuePair, Id)>,
    id: Id,
    device: Arc<Device>,
    pub address: SocketAddr,
}

impl Listener {
    /// Port 0 takes any that is free.
    pub fn bind(device: &Arc<Device>, mut address: SocketAddr) -> Result<Self, Error> {
        let (id, mut raw_address) = (Id::new()?, SocketAddrAny::from(address));
        // SAFETY: the id exists, and the address is a local that is only read.
        unsafe {
            check(
                "rdma_bind_addr",
                cm().rdma_bind_addr(id.raw.as_ptr(), raw_address.as_mut_ptr().cast()),
            )?;
            check("rdma_listen", cm().rdma_listen(id.raw.as_ptr(), BACKLOG))?;
            address.set_port(u16::from_be(cm().rdma_get_src_port(id.raw.as_ptr())));
        }
        Ok(Self {
            accepted: HashMap::new(),
            id,
            device: device.clone(),
            address,
        })
    }

    /// Call this when the descriptor is readable.
    pub fn handle_events(&mut self) {
        while let Ok(event) = self.id.channel.next() {
            match (event.kind, NonNull::new(event.id)) {
                (sys::RDMA_CM_EVENT_CONNECT_REQUEST, Some(raw)) => {
                    let id = Id {
                        raw,
                        channel: self.id.channel.clone(),
                    };
                    match self.accept(&id, event.read_depths) {
                        Ok(queue_pair) => drop(self.accepted.insert(event.id.addr(), (queue_pair, id))),
                        // Dropping the id rejects the request.
                        Err(error) => log::warn!("could not accept an RDMA connection: {error}"),
                    }
                }
                (sys::RDMA_CM_EVENT_ESTABLISHED, _) => {}
                _ => drop(self.accepted.remove(&event.id.addr())),
            }
        }
    }

    fn accept(&self, id: &Id, (responder_resources, _): (u8, u8)) -> Result<QueuePair, Error> {
        if self.accepted.len() >= ACCEPTED_MAX {
            return Err(Error::Call {
                call: "rdma_accept",
                cause: io::Error::other("there are too many connections"),
            });
        }
        let queue_pair = id.create_queue_pair(&self.device)?;
        let mut parameters = parameters((responder_resources.clamp(1, self.device.read_depth), 0));
        // SAFETY: the id exists, and the parameters are a local.
        check("rdma_accept", unsafe {
            cm().rdma_accept(id.raw.as_ptr(), &raw mut parameters)
        })?;
        Ok(queue_pair)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.channel.as_fd()
    }
}
