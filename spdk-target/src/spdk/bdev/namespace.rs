//! NVMe commands to a namespace, past the bdevs that are stacked on it.
//!
//! Invariants:
//! - A namespace has at most one command in flight, since all its commands use one page.
//! - A command holds the page, the channel and the descriptor until its callback, also past the deadline.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::{Either, select};
use kantele_runtime::{IoError, PAGE_BYTES, Region};
use spdk_sys as sys;

use super::descriptor::{Access, Descriptor, RawChannel};
use super::dma;
use super::nvme_status::NvmeStatus;
use crate::spdk::thread::{self, AppThread};
use crate::vitals::{self, Stall, Vitals};

/// The data of a command: two keys, as Reservation Register and Reservation Acquire take them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Keys {
    /// The key with which this host is registered.
    pub current: u64,
    /// The key to register, or the key to preempt.
    pub other: u64,
}

const _: () = assert!(size_of::<Keys>() == 16 && size_of::<Keys>() <= PAGE_BYTES);

/// All that a command needs until SPDK calls back.
struct Resources {
    /// It comes before `descriptor`, so that it is dropped first.
    channel: RawChannel,
    page: Region,
    descriptor: Descriptor,
    /// Set for a command that is past the deadline.
    stall: Cell<Option<Stall>>,
}

/// What SPDK's callback is given.
struct InFlight {
    resources: Rc<Resources>,
    reply: oneshot::Sender<NvmeStatus>,
}

unsafe extern "C" fn on_complete(io: *mut sys::spdk_bdev_io, _success: bool, argument: *mut c_void) {
    thread::note_io_ended();
    // SAFETY: the I/O has completed, and is freed only below.
    let status = unsafe { NvmeStatus::of(io) };
    // SAFETY: the I/O is ours to free, and is not used again.
    unsafe { sys::spdk_bdev_free_io(io) };
    // SAFETY: SPDK calls this once, on the thread of the submission, with the box that was made there.
    let command = unsafe { Box::from_raw(argument.cast::<InFlight>()) };
    drop(command.resources);
    // Nobody waits after the deadline.
    let _ = command.reply.send(status);
}

/// An NVMe bdev that is open for commands. Keep it only for a few of them: the bdev cannot be removed meanwhile.
pub struct Namespace {
    resources: Rc<Resources>,
    /// Of the bdev on whose behalf the commands are sent.
    vitals: Arc<Vitals>,
}

impl Namespace {
    pub fn open(app: AppThread, name: &str, vitals: Arc<Vitals>) -> Result<Self, IoError> {
        let descriptor = Descriptor::open(app, name, Access::Commands, || {}).map_err(|_| IoError::Gone)?;
        let page = dma::allocate(PAGE_BYTES).map_err(|_| IoError::Refused(libc::ENOMEM))?;
        let resources = Rc::new(Resources {
            channel: descriptor.channel()?,
            page,
            descriptor,
            stall: Cell::new(None),
        });
        Ok(Self { resources, vitals })
    }

    /// Sends one command, and waits for its status until the bdev's deadline.
    pub async fn send(&self, opcode: u8, dword_10: u32, keys: Keys) -> Result<NvmeStatus, IoError> {
        let earlier_command_has_page = Rc::strong_count(&self.resources) > 1;
        if earlier_command_has_page || self.vitals.is_stalled() {
            return Err(IoError::TimedOut);
        }
        match self.submit(opcode, dword_10, keys) {
            Ok(status) => self.await_status(status).await,
            Err(libc::ENOTSUP) => Ok(NvmeStatus::Unsupported),
            Err(errno) => Err(IoError::Refused(errno)),
        }
    }

    /// Hands a command to SPDK. It fails with an `errno`.
    fn submit(&self, opcode: u8, dword_10: u32, keys: Keys) -> Result<oneshot::Receiver<NvmeStatus>, i32> {
        assert_eq!(Rc::strong_count(&self.resources), 1, "a command is in flight");
        let resources = &self.resources;
        let data = resources.page.start().cast::<Keys>();
        let little_endian = Keys {
            current: keys.current.to_le(),
            other: keys.other.to_le(),
        };
        // SAFETY: no command has the page, which is large and aligned enough.
        unsafe { data.write(little_endian) };

        let (reply, status) = oneshot::channel();
        let in_flight = Box::into_raw(Box::new(InFlight {
            resources: resources.clone(),
            reply,
        }));
        thread::note_io_started();
        // SAFETY: the box keeps the page, the channel and the descriptor until the callback.
        let result = unsafe {
            sys::kantele_nvme_command(
                resources.descriptor.raw(),
                resources.channel.raw(),
                opcode,
                dword_10,
                data.as_ptr().cast(),
                size_of::<Keys>(),
                Some(on_complete),
                in_flight.cast(),
            )
        };
        if result != 0 {
            thread::note_io_ended();
            // SAFETY: SPDK has refused the command, and will not call back.
            drop(unsafe { Box::from_raw(in_flight) });
            return Err(-result);
        }
        Ok(status)
    }

    async fn await_status(&self, mut status: oneshot::Receiver<NvmeStatus>) -> Result<NvmeStatus, IoError> {
        let mut age = Duration::ZERO;
        while !vitals::is_overdue(age) && !self.vitals.is_stalled() {
            match select(&mut status, pin!(vitals::tick())).await {
                Either::Left((status, _)) => return Ok(status.expect("the callback replies")),
                Either::Right((elapsed, _)) => age += elapsed,
            }
        }
        self.resources.stall.set(Some(self.vitals.stall()));
        Err(IoError::TimedOut)
    }
}
