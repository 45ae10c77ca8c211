//! I/O on one thread. An operation is SPDK's from its submission to its callback, and keeps the channel open.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;

use kantele_runtime::{Channel, Command, IoError, Operation, spawn, yield_now};
use spdk_sys as sys;

use super::Bdev;
use super::bdev::Flush;
use super::worker::{IN_FLIGHT, is_worker};

/// What the callback is given. They are reused, so that a submission allocates nothing.
struct Slot {
    operation: *mut c_void,
    channel: Option<Rc<Inner>>,
}

/// Returns itself if SPDK still has no room.
type Attempt = dyn FnOnce(&Rc<Inner>) -> Option<Retry>;
struct Retry(Box<Attempt>);

struct Inner {
    raw: NonNull<sys::spdk_io_channel>,
    bdev: Bdev,
    #[expect(clippy::vec_box, reason = "SPDK is given the boxes' addresses")]
    spare_slots: RefCell<Vec<Box<Slot>>>,
    /// As long as its submitters' own limits allow.
    waiting: RefCell<VecDeque<Retry>>,
    is_retrying: Cell<bool>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: this is the thread that got it, and nothing is in flight, since operations hold the channel.
        unsafe { sys::spdk_put_io_channel(self.raw.as_ptr()) };
    }
}

pub struct BdevChannel(Rc<Inner>);

impl BdevChannel {
    pub(super) fn new(bdev: Bdev) -> Result<Self, IoError> {
        assert!(is_worker());
        // SAFETY: this is an SPDK thread, and the descriptor is open.
        let raw = unsafe { sys::spdk_bdev_get_io_channel(bdev.0.descriptor.raw.as_ptr()) };
        let raw = NonNull::new(raw).ok_or(IoError::Refused(libc::ENOMEM))?;
        Ok(Self(Rc::new(Inner {
            raw,
            bdev,
            spare_slots: RefCell::default(),
            waiting: RefCell::default(),
            is_retrying: Cell::new(false),
        })))
    }
}

/// # Safety
/// `slot` was made by `try_submit` for an `O`, and SPDK is done with it.
#[inline]
unsafe fn reclaim<O>(slot: *mut c_void) -> Box<O> {
    IN_FLIGHT.set(IN_FLIGHT.get() - 1);
    // SAFETY: both were boxes, and this is the one time that they are taken back.
    let (operation, mut slot) =
        unsafe { (Box::from_raw((*slot.cast::<Slot>()).operation.cast()), Box::from_raw(slot.cast::<Slot>())) };
    let channel = slot.channel.take().expect("a slot in flight has its channel");
    channel.spare_slots.borrow_mut().push(slot);
    operation
}

unsafe extern "C" fn on_complete<O: Operation>(io: *mut sys::spdk_bdev_io, success: bool, slot: *mut c_void) {
    // SAFETY: SPDK calls this once for each accepted submission, on its thread.
    let operation = unsafe {
        sys::spdk_bdev_free_io(io);
        reclaim::<O>(slot)
    };
    operation.complete(if success { Ok(()) } else { Err(IoError::Failed) });
}

impl Inner {
    /// Gives the operation back if SPDK has run out of I/O descriptors.
    #[inline]
    fn try_submit<O: Operation>(self: &Rc<Self>, operation: Box<O>) -> Option<Box<O>> {
        if IN_FLIGHT.get() >= self.bdev.0.in_flight_max {
            return Some(operation);
        }
        let command = operation.command();
        let mut slot = self
            .spare_slots
            .borrow_mut()
            .pop()
            .unwrap_or_else(|| Box::new(Slot { operation: null_mut(), channel: None }));
        *slot = Slot { operation: Box::into_raw(operation).cast(), channel: Some(self.clone()) };
        IN_FLIGHT.set(IN_FLIGHT.get() + 1);
        let (descriptor, channel, slot) =
            (self.bdev.0.descriptor.raw.as_ptr(), self.raw.as_ptr(), Box::into_raw(slot).cast());
        let done = Some(on_complete::<O> as _);
        // SAFETY: the operation keeps its memory valid until it completes, and the slot keeps the channel open.
        let result = unsafe {
            match command {
                Command::Read { offset, memory } | Command::Write { offset, memory } => {
                    let call = if matches!(command, Command::Read { .. }) {
                        sys::spdk_bdev_read
                    } else {
                        sys::spdk_bdev_write
                    };
                    call(descriptor, channel, memory.start().cast(), offset, memory.bytes() as u64, done, slot)
                }
                Command::Unmap { offset, bytes } => {
                    sys::spdk_bdev_unmap(descriptor, channel, offset, bytes, done, slot)
                }
                Command::Flush => {
                    sys::spdk_bdev_flush_blocks(descriptor, channel, 0, self.bdev.0.info.blocks, done, slot)
                }
            }
        };
        if result == 0 {
            return None;
        }
        // SAFETY: SPDK has refused it, and will not call back.
        let operation = unsafe { reclaim::<O>(slot) };
        if result == -libc::ENOMEM {
            return Some(operation);
        }
        operation.complete(Err(IoError::Refused(-result)));
        None
    }

    fn retry<O: Operation>(operation: Box<O>) -> Retry {
        Retry(Box::new(|channel| channel.try_submit(operation).map(Self::retry)))
    }

    /// By polling. SPDK's own wait queue wakes a thread only when that same thread frees a descriptor.
    #[cold]
    fn wait_for_room<O: Operation>(self: &Rc<Self>, operation: Box<O>) {
        self.waiting.borrow_mut().push_back(Self::retry(operation));
        if self.is_retrying.replace(true) {
            return;
        }
        let this = self.clone();
        spawn(async move {
            while let Some(Retry(attempt)) = { this.waiting.borrow_mut().pop_front() } {
                if let Some(again) = attempt(&this) {
                    this.waiting.borrow_mut().push_front(again);
                    yield_now().await;
                }
            }
            this.is_retrying.set(false);
        })
        .detach();
    }
}

impl Channel for BdevChannel {
    #[inline]
    fn submit<O: Operation>(&self, operation: Box<O>) {
        let this = &self.0;
        match (operation.command(), &this.bdev.0.flush) {
            (Command::Flush, Flush::Nothing) => operation.complete(Ok(())),
            (Command::Unmap { .. }, _) if !this.bdev.0.has_unmap => operation.complete(Ok(())),
            (Command::Flush, Flush::File(file)) => file.sync(|result| operation.complete(result)),
            _ if this.is_retrying.get() => this.wait_for_room(operation),
            _ => this.try_submit(operation).into_iter().for_each(|operation| this.wait_for_room(operation)),
        }
    }
}
