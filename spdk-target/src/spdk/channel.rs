//! I/O on one thread. An operation is SPDK's from its submission to its callback, and keeps the channel open.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::Instant;

use kantele_runtime::{Channel, Command, IoError, Operation, spawn, yield_now};
use spdk_sys as sys;

use super::Bdev;
use super::loans::{Loans, Returned};
use super::namespace::Status;
use super::worker::{IN_FLIGHT, is_worker};
use crate::backing_file::{BackingFile, Outcome};
use crate::vitals;

/// Returns itself if SPDK still has no room.
type Attempt = dyn FnOnce(&Rc<Inner>) -> Option<Retry>;
struct Retry(Box<Attempt>);

struct Inner {
    raw: NonNull<sys::spdk_io_channel>,
    bdev: Bdev,
    loans: Loans<Self>,
    is_watched: Cell<bool>,
    /// As long as its submitters' own limits allow.
    waiting: RefCell<VecDeque<Retry>>,
    is_retrying: Cell<bool>,
    /// Of the bdev's file, before this channel's first write.
    known_flush_failures: u64,
}

impl AsRef<Loans<Self>> for Inner {
    fn as_ref(&self) -> &Loans<Self> {
        &self.loans
    }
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
        let known_flush_failures = bdev.0.file.as_ref().map_or(0, BackingFile::flush_failures);
        let (loans, is_watched, waiting, is_retrying) = Default::default();
        Ok(Self(Rc::new(Inner {
            raw,
            bdev,
            loans,
            is_watched,
            waiting,
            is_retrying,
            known_flush_failures,
        })))
    }
}

unsafe extern "C" fn on_complete<O: Operation>(io: *mut sys::spdk_bdev_io, success: bool, ticket: *mut c_void) {
    IN_FLIGHT.set(IN_FLIGHT.get() - 1);
    // SAFETY: SPDK calls this once for each accepted submission, on its thread.
    unsafe {
        let failure = (!success).then(|| Status::of(io));
        sys::spdk_bdev_free_io(io);
        let Returned {
            channel,
            operation,
            was_given_up,
        } = Loans::<Inner>::take_back::<O>(ticket);
        match failure {
            None => operation.complete(Ok(())),
            Some(status) if was_given_up => channel.fail(operation, status.into()),
            Some(status) => channel.explain(operation, status.into()),
        }
    }
}

impl Inner {
    #[inline]
    fn lend<O: Operation>(self: &Rc<Self>, operation: Box<O>) -> *mut c_void {
        if !self.is_watched.replace(true) {
            self.watch();
        }
        Loans::lend(self, operation)
    }

    /// It ends when the channel is idle, so that the reactor can sleep.
    #[cold]
    fn watch(self: &Rc<Self>) {
        let channel = Rc::downgrade(self);
        spawn(async move {
            loop {
                let elapsed = vitals::tick().await;
                let Some(channel) = channel.upgrade() else { return };
                channel.loans.check(elapsed, &channel.bdev.0.vitals);
                if channel.loans.is_empty() {
                    return channel.is_watched.set(false);
                }
            }
        })
        .detach();
    }

    #[cold]
    fn fail<O: Operation>(&self, operation: Box<O>, cause: IoError) {
        let action = match operation.command() {
            Command::Read { .. } => "read from",
            Command::Write { .. } => "write to",
            Command::Flush => "flush",
            Command::Unmap { .. } => "unmap space of",
            Command::Provision { .. } => "allocate space for",
        };
        if !operation.has_lost_memory() {
            self.bdev.0.vitals.note_error(action, cause);
        }
        operation.complete(Err(cause));
    }

    /// Fails an operation that SPDK has failed, with a better reason if there is one.
    #[cold]
    fn explain<O: Operation>(self: &Rc<Self>, operation: Box<O>, cause: IoError) {
        match (operation.command(), &self.bdev.0.file) {
            (Command::Write { offset, memory }, Some(file)) if !self.bdev.0.vitals.is_stalled() => {
                self.await_helper(operation, file.explain_failed_write(offset, memory.bytes() as u64));
            }
            _ => self.fail(operation, cause),
        }
    }

    fn await_helper<O: Operation>(self: &Rc<Self>, operation: Box<O>, outcome: Outcome) {
        let ticket = self.lend(operation);
        spawn(async move {
            let outcome = outcome.await;
            // SAFETY: the ticket is from just above, and only this task has it.
            let Returned { channel, operation, .. } = unsafe { Loans::<Self>::take_back::<O>(ticket) };
            match outcome {
                Ok(()) => operation.complete(Ok(())),
                Err(cause) => channel.fail(operation, cause),
            }
        })
        .detach();
    }

    /// Gives the operation back if SPDK has run out of I/O descriptors.
    #[inline]
    fn try_submit<O: Operation>(self: &Rc<Self>, operation: Box<O>) -> Option<Box<O>> {
        let bdev = &*self.bdev.0;
        if IN_FLIGHT.get() >= bdev.in_flight_max {
            return Some(operation);
        }
        let command = operation.command();
        let ticket = self.lend(operation);
        IN_FLIGHT.set(IN_FLIGHT.get() + 1);
        let (descriptor, channel) = (bdev.descriptor.raw.as_ptr(), self.raw.as_ptr());
        let done = Some(on_complete::<O> as _);
        // SAFETY: the operation keeps its memory valid until it completes, and its loan keeps the channel open.
        let result = unsafe {
            match command {
                Command::Read { offset, memory } | Command::Write { offset, memory } => {
                    let call = if matches!(command, Command::Read { .. }) {
                        sys::spdk_bdev_read
                    } else {
                        sys::spdk_bdev_write
                    };
                    call(
                        descriptor,
                        channel,
                        memory.start().cast(),
                        bdev.start + offset,
                        memory.bytes() as u64,
                        done,
                        ticket,
                    )
                }
                Command::Unmap { offset, bytes } => {
                    sys::spdk_bdev_unmap(descriptor, channel, bdev.start + offset, bytes, done, ticket)
                }
                Command::Flush => {
                    let Range { start, end } = bdev.flush_range;
                    sys::spdk_bdev_flush_blocks(descriptor, channel, start, end - start, done, ticket)
                }
                Command::Provision { .. } => unreachable!("only a file is provisioned"),
            }
        };
        if result == 0 {
            return None;
        }
        IN_FLIGHT.set(IN_FLIGHT.get() - 1);
        // SAFETY: SPDK has refused it, and will not call back.
        let Returned { operation, .. } = unsafe { Loans::<Self>::take_back::<O>(ticket) };
        if result == -libc::ENOMEM {
            return Some(operation);
        }
        self.fail(operation, IoError::Refused(-result));
        None
    }

    fn retry<O: Operation>(operation: Box<O>, since: Instant) -> Retry {
        Retry(Box::new(move |channel| {
            if channel.bdev.0.vitals.is_stalled() || vitals::is_overdue(since.elapsed()) {
                channel.fail(operation, IoError::TimedOut);
                return None;
            }
            channel
                .try_submit(operation)
                .map(|operation| Self::retry(operation, since))
        }))
    }

    /// By polling. SPDK's own wait queue wakes a thread only when that same thread frees a descriptor.
    #[cold]
    fn wait_for_room<O: Operation>(self: &Rc<Self>, operation: Box<O>) {
        self.waiting
            .borrow_mut()
            .push_back(Self::retry(operation, Instant::now()));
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
        let (this, bdev) = (&self.0, &*self.0.bdev.0);
        match (operation.command(), &bdev.file) {
            _ if bdev.vitals.is_stalled() => operation.complete(Err(IoError::TimedOut)),
            (Command::Flush, Some(file)) => this.await_helper(operation, file.sync(this.known_flush_failures)),
            (Command::Unmap { offset, bytes }, Some(file)) => this.await_helper(operation, file.unmap(offset, bytes)),
            (Command::Provision { offset, bytes }, Some(file)) => {
                this.await_helper(operation, file.provision(offset, bytes));
            }
            (Command::Flush, None) if !bdev.has_flush => operation.complete(Ok(())),
            (Command::Unmap { .. }, None) if !bdev.has_unmap => operation.complete(Ok(())),
            (Command::Provision { .. }, None) => operation.complete(Ok(())),
            _ if this.is_retrying.get() => this.wait_for_room(operation),
            _ => this
                .try_submit(operation)
                .into_iter()
                .for_each(|operation| this.wait_for_room(operation)),
        }
    }
}
