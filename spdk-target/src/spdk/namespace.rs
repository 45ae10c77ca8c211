//! NVMe commands to a namespace, past the bdevs that are stacked on it.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::{Either, select};
use kantele_runtime::{Device, IoError, PAGE_BYTES, Region};
use spdk_sys as sys;

use super::descriptor::{Access, Descriptor};
use super::worker::IN_FLIGHT;
use super::{AppThread, Bdev};
use crate::vitals::{self, Stall, Vitals};

/// Two keys, as Reservation Register and Reservation Acquire take them.
const DATA_BYTES: usize = 16;

/// What an NVMe completion says, as far as it matters here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success,
    Conflict,
    /// The drive lacks the command or one of its options, or has no id for this host.
    Unsupported,
    Failure,
}

impl Status {
    /// # Safety
    /// The I/O has completed, and has not been freed.
    pub unsafe fn of(io: *mut sys::spdk_bdev_io) -> Self {
        let (mut result, mut kind, mut code) = (0, 0, 0);
        // SAFETY: it reads the I/O, and writes to the locals.
        unsafe { sys::spdk_bdev_io_get_nvme_status(io, &raw mut result, &raw mut kind, &raw mut code) };
        // The generic status codes of the NVMe base specification.
        match (kind, code) {
            (0, 0x00) => Self::Success,
            (0, 0x83) => Self::Conflict,
            (0, 0x01 | 0x02 | 0x0c | 0x18 | 0x27) => Self::Unsupported,
            _ => Self::Failure,
        }
    }
}

impl From<Status> for IoError {
    fn from(status: Status) -> Self {
        if status == Status::Conflict {
            Self::Reserved
        } else {
            Self::Failed
        }
    }
}

/// All that a command needs until SPDK calls back.
struct Open {
    channel: NonNull<sys::spdk_io_channel>,
    data: Region,
    descriptor: Descriptor,
    /// Set for a command that is past the deadline.
    stall: Cell<Option<Stall>>,
}

impl Drop for Open {
    fn drop(&mut self) {
        // SAFETY: this is the thread that got it, and a command in flight would hold this value.
        unsafe { sys::spdk_put_io_channel(self.channel.as_ptr()) };
    }
}

type InFlight = (Rc<Open>, oneshot::Sender<Status>);

unsafe extern "C" fn on_complete(io: *mut sys::spdk_bdev_io, _: bool, in_flight: *mut c_void) {
    IN_FLIGHT.set(IN_FLIGHT.get() - 1);
    // SAFETY: SPDK calls this once, on the thread of the submission, with the box that was made there.
    unsafe {
        let status = Status::of(io);
        sys::spdk_bdev_free_io(io);
        let (open, reply) = *Box::from_raw(in_flight.cast::<InFlight>());
        drop(open);
        // Nobody waits after the deadline.
        let _ = reply.send(status);
    }
}

/// Keep it only for a few commands: the namespace cannot be removed meanwhile.
pub struct Namespace {
    open: Rc<Open>,
    /// Of the bdev on whose behalf the commands are sent.
    vitals: Arc<Vitals>,
}

impl Namespace {
    pub fn open(app: AppThread, name: &str, vitals: Arc<Vitals>) -> Result<Self, IoError> {
        let descriptor = Descriptor::open(app, name, Access::Commands, || {}).map_err(|_| IoError::Gone)?;
        let data = Bdev::allocate(PAGE_BYTES).map_err(|_| IoError::Refused(libc::ENOMEM))?;
        // SAFETY: this is an SPDK thread, and the descriptor is open.
        let channel = unsafe { sys::spdk_bdev_get_io_channel(descriptor.raw.as_ptr()) };
        let channel = NonNull::new(channel).ok_or(IoError::Refused(libc::ENOMEM))?;
        Ok(Self {
            open: Rc::new(Open {
                channel,
                data,
                descriptor,
                stall: Cell::new(None),
            }),
            vitals,
        })
    }

    pub async fn send(&self, opcode: u8, dword_10: u32, keys: [u64; 2]) -> Result<Status, IoError> {
        // An earlier command would still have the data.
        if self.vitals.is_stalled() || Rc::strong_count(&self.open) > 1 {
            return Err(IoError::TimedOut);
        }
        let (reply, mut status) = oneshot::channel();
        let in_flight = Box::into_raw(Box::<InFlight>::new((self.open.clone(), reply)));
        let Open {
            channel,
            data,
            descriptor,
            ..
        } = &*self.open;
        IN_FLIGHT.set(IN_FLIGHT.get() + 1);
        // SAFETY: no command has the page, and the box keeps it, the channel and the descriptor until the callback.
        let result = unsafe {
            data.start().cast().write(keys.map(u64::to_le));
            let (descriptor, data) = (descriptor.raw.as_ptr(), data.start().as_ptr().cast());
            let (done, argument) = (Some(on_complete as _), in_flight.cast());
            sys::kantele_nvme_command(
                descriptor,
                channel.as_ptr(),
                opcode,
                dword_10,
                data,
                DATA_BYTES,
                done,
                argument,
            )
        };
        if result != 0 {
            IN_FLIGHT.set(IN_FLIGHT.get() - 1);
            // SAFETY: SPDK has refused it, and will not call back.
            drop(unsafe { Box::from_raw(in_flight) });
            return if result == -libc::ENOTSUP {
                Ok(Status::Unsupported)
            } else {
                Err(IoError::Refused(-result))
            };
        }
        let mut age = Duration::ZERO;
        while !vitals::is_overdue(age) && !self.vitals.is_stalled() {
            match select(&mut status, std::pin::pin!(vitals::tick())).await {
                Either::Left((status, _)) => return Ok(status.expect("the callback replies")),
                Either::Right((elapsed, _)) => age += elapsed,
            }
        }
        self.open.stall.set(Some(self.vitals.stall()));
        Err(IoError::TimedOut)
    }
}
