//! I/O to a bdev from one thread.
//!
//! An operation goes one of three ways: to SPDK, to a helper of the bdev's file, or into a queue while SPDK has no room.
//!
//! Invariants:
//! - Each operation is completed exactly once.
//! - While SPDK or a helper has an operation, that operation is a loan, which keeps the channel open.
//! - While this thread has any loan, one task checks the deadlines.
//! - No operation overtakes those that wait for room.
//! - A stalled bdev is given nothing new, since a late write must not land on top of a newer one.
#![expect(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use kantele_runtime::{Channel, Command, IoError, Operation, spawn, yield_now};
use spdk_sys as sys;

use super::descriptor::RawChannel;
use super::loans::{Lender, Loans, Returned, Ticket};
use super::nvme_status::NvmeStatus;
use super::open::OpenBdev;
use crate::backing_file::{BackingFile, Outcome};
use crate::spdk::thread;
use crate::vitals::{self, Vitals};

thread_local! {
    /// It is never dropped: a device may use what is lent until the process ends. That also spares each access a check.
    static LOANS: ManuallyDrop<Loans<OpenChannel>> = const { ManuallyDrop::new(Loans::new()) };
    /// Whether the task that checks this thread's deadlines is running.
    static IS_WATCHING: Cell<bool> = const { Cell::new(false) };
}

/// This thread's loans. Work inside `LocalKey::with` would not be inlined.
#[inline(always)]
fn loans() -> &'static Loans<OpenChannel> {
    let loans = LOANS.with(|loans| &raw const **loans);
    // SAFETY: the table is never dropped, and is not `Sync`. So only this thread has the reference, and only for a call.
    unsafe { &*loans }
}

/// One thread's way into a bdev.
pub struct BdevChannel(Rc<OpenChannel>);

/// What the handle and the loans of a channel share.
struct OpenChannel {
    /// It comes before `bdev`, so that it is dropped before the descriptor.
    raw: RawChannel,
    bdev: Arc<OpenBdev>,
    /// The operations for which SPDK has had no room. The submitters' own limits bound this queue.
    waiting: RefCell<VecDeque<Box<dyn Retry>>>,
    /// Whether the task that empties `waiting` is running.
    is_retrying: Cell<bool>,
    /// How many flushes of the bdev's file had failed before this channel's first write.
    known_flush_failures: u64,
}

impl BdevChannel {
    pub(super) fn new(bdev: Arc<OpenBdev>) -> Result<Self, IoError> {
        let raw = bdev.descriptor.channel()?;
        let known_flush_failures = bdev.file.as_ref().map_or(0, BackingFile::flush_failures);
        Ok(Self(Rc::new(OpenChannel {
            raw,
            bdev,
            waiting: RefCell::default(),
            is_retrying: Cell::new(false),
            known_flush_failures,
        })))
    }
}

impl Channel for BdevChannel {
    #[inline(always)]
    fn submit<O: Operation>(&self, operation: Box<O>) {
        let channel = &self.0;
        let bdev = &*channel.bdev;
        if bdev.vitals.is_stalled() {
            return operation.complete(Err(IoError::TimedOut));
        }
        match (operation.command(), &bdev.file) {
            (Command::Read { .. } | Command::Write { .. }, _) => channel.submit_or_wait(operation),

            (Command::Flush, Some(file)) => channel.await_helper(operation, file.sync(channel.known_flush_failures)),
            (Command::Unmap { offset, bytes }, Some(file)) => {
                channel.await_helper(operation, file.unmap(offset, bytes));
            }
            (Command::Provision { offset, bytes }, Some(file)) => {
                channel.await_helper(operation, file.provision(offset, bytes));
            }

            (Command::Flush, None) if bdev.has_flush => channel.submit_or_wait(operation),
            (Command::Unmap { .. }, None) if bdev.has_unmap => channel.submit_or_wait(operation),
            (Command::Flush | Command::Unmap { .. } | Command::Provision { .. }, None) => operation.complete(Ok(())),
        }
    }

    #[inline]
    fn expect(&self, offset: u64) {
        self.0.bdev.ram_contents.prefetch(offset);
    }
}

impl Lender for OpenChannel {
    fn vitals(&self) -> &Arc<Vitals> {
        &self.bdev.vitals
    }
}

/// Submitting to SPDK.
impl OpenChannel {
    #[inline(always)]
    fn submit_or_wait<O: Operation>(self: &Rc<Self>, operation: Box<O>) {
        if self.is_retrying.get() {
            self.wait_for_room(operation);
        } else if let Err(operation) = self.try_submit(operation) {
            self.wait_for_room(operation);
        }
    }

    /// Hands an operation to SPDK, or fails it. It gives the operation back only if there is no room for it just now.
    #[inline(always)]
    fn try_submit<O: Operation>(self: &Rc<Self>, operation: Box<O>) -> Result<(), Box<O>> {
        if thread::ios_in_flight() >= self.bdev.in_flight_max {
            return Err(operation);
        }
        let command = operation.command();
        let ticket = self.lend(operation);
        thread::note_io_started();
        // SAFETY: the command and the ticket are those of the `O` that has just been lent.
        let result = unsafe { self.start::<O>(command, ticket) };
        if result == 0 {
            return Ok(());
        }

        thread::note_io_ended();
        // SAFETY: SPDK has refused the operation, and will not call back.
        let operation = unsafe { take_back::<O>(ticket) }.operation;
        if result == -libc::ENOMEM {
            return Err(operation);
        }
        self.fail(operation, IoError::Refused(-result));
        Ok(())
    }

    /// Calls SPDK, and returns zero or a negative `errno`.
    ///
    /// # Safety
    /// The ticket is of a loan of an `O` by this channel, and the command is that operation's.
    #[inline(always)]
    unsafe fn start<O: Operation>(&self, command: Command, ticket: Ticket) -> c_int {
        let descriptor = self.bdev.descriptor.raw();
        let channel = self.raw.raw();
        let start = self.bdev.start;
        let done: sys::spdk_bdev_io_completion_cb = Some(on_complete::<O>);
        let argument = ticket.into_argument();
        // SAFETY: the operation keeps its memory valid until it completes, and its loan keeps the channel open.
        unsafe {
            match command {
                Command::Read { offset, memory } => {
                    let data = memory.start().cast();
                    let bytes = memory.bytes() as u64;
                    sys::spdk_bdev_read(descriptor, channel, data, start + offset, bytes, done, argument)
                }
                Command::Write { offset, memory } => {
                    let data = memory.start().cast();
                    let bytes = memory.bytes() as u64;
                    sys::spdk_bdev_write(descriptor, channel, data, start + offset, bytes, done, argument)
                }
                Command::Unmap { offset, bytes } => {
                    sys::spdk_bdev_unmap(descriptor, channel, start + offset, bytes, done, argument)
                }
                Command::Flush => {
                    let blocks = &self.bdev.flush_blocks;
                    let count = blocks.end - blocks.start;
                    sys::spdk_bdev_flush_blocks(descriptor, channel, blocks.start, count, done, argument)
                }
                Command::Provision { .. } => unreachable!("only a file is provisioned"),
            }
        }
    }

    #[inline]
    fn lend<O: Operation>(self: &Rc<Self>, operation: Box<O>) -> Ticket {
        if !IS_WATCHING.get() {
            watch_deadlines();
        }
        loans().lend(self.clone(), operation)
    }
}

/// # Safety
/// The ticket is from `lend` for an `O`, on this thread, and this is the one time that it is used.
#[inline]
unsafe fn take_back<O>(ticket: Ticket) -> Returned<OpenChannel, O> {
    // SAFETY: as the caller promises.
    unsafe { loans().take_back(ticket) }
}

/// SPDK calls this once for each submission that it has accepted, on that submission's thread.
unsafe extern "C" fn on_complete<O: Operation>(io: *mut sys::spdk_bdev_io, success: bool, argument: *mut c_void) {
    thread::note_io_ended();
    let failure = if success {
        None
    } else {
        // SAFETY: the I/O has completed, and is freed only below.
        Some(unsafe { NvmeStatus::of(io) }.as_error())
    };
    // SAFETY: the I/O is ours to free, and is not used again.
    unsafe { sys::spdk_bdev_free_io(io) };
    // SAFETY: the argument is the ticket that `start` passed for an `O`.
    let returned = unsafe { take_back::<O>(Ticket::from_argument(argument)) };
    match failure {
        None => returned.operation.complete(Ok(())),
        Some(cause) if returned.was_given_up => returned.lender.fail(returned.operation, cause),
        Some(cause) => returned.lender.explain_and_fail(returned.operation, cause),
    }
}

/// Starts the task that checks this thread's deadlines. It ends when nothing is lent, so that the reactor can sleep.
#[cold]
fn watch_deadlines() {
    IS_WATCHING.set(true);
    spawn(async {
        loop {
            let elapsed = vitals::tick().await;
            loans().check(elapsed);
            if loans().is_empty() {
                break;
            }
        }
        IS_WATCHING.set(false);
    })
    .detach();
}

/// Failures, and work for helpers.
impl OpenChannel {
    /// Completes an operation with an error, which counts against the bdev.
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
            self.bdev.vitals.note_error(action, cause);
        }
        operation.complete(Err(cause));
    }

    /// Fails an operation that SPDK has failed, with a better reason if the bdev's file can give one.
    #[cold]
    fn explain_and_fail<O: Operation>(self: &Rc<Self>, operation: Box<O>, cause: IoError) {
        if let Command::Write { offset, memory } = operation.command()
            && let Some(file) = &self.bdev.file
            && !self.bdev.vitals.is_stalled()
        {
            let explanation = file.explain_failed_write(offset, memory.bytes() as u64);
            self.await_helper(operation, explanation);
        } else {
            self.fail(operation, cause);
        }
    }

    /// Completes an operation with the outcome of a helper's work. Meanwhile the operation has a deadline as any other.
    fn await_helper<O: Operation>(self: &Rc<Self>, operation: Box<O>, outcome: Outcome) {
        let ticket = self.lend(operation);
        spawn(async move {
            let outcome = outcome.await;
            // SAFETY: the ticket is from just above, and only this task has it.
            let returned = unsafe { take_back::<O>(ticket) };
            match outcome {
                Ok(()) => returned.operation.complete(Ok(())),
                Err(cause) => returned.lender.fail(returned.operation, cause),
            }
        })
        .detach();
    }
}

/// A waiting operation of any type.
trait Retry {
    /// Submits or fails the operation, or gives it back if SPDK still has no room.
    fn retry(self: Box<Self>, channel: &Rc<OpenChannel>) -> Result<(), Box<dyn Retry>>;
}

struct Waiting<O> {
    operation: Box<O>,
    since: Instant,
}

impl<O: Operation> Retry for Waiting<O> {
    fn retry(self: Box<Self>, channel: &Rc<OpenChannel>) -> Result<(), Box<dyn Retry>> {
        let Self { operation, since } = *self;
        if channel.bdev.vitals.is_stalled() || vitals::is_overdue(since.elapsed()) {
            channel.fail(operation, IoError::TimedOut);
            return Ok(());
        }
        match channel.try_submit(operation) {
            Ok(()) => Ok(()),
            Err(operation) => Err(Box::new(Self { operation, since })),
        }
    }
}

/// Waiting while SPDK has run out of I/O descriptors.
impl OpenChannel {
    #[cold]
    fn wait_for_room<O: Operation>(self: &Rc<Self>, operation: Box<O>) {
        let since = Instant::now();
        self.waiting
            .borrow_mut()
            .push_back(Box::new(Waiting { operation, since }));
        if !self.is_retrying.replace(true) {
            spawn(self.clone().retry_all()).detach();
        }
    }

    /// Empties the queue by polling. SPDK's own wait queue wakes a thread only when that same thread frees a descriptor.
    async fn retry_all(self: Rc<Self>) {
        while let Some(oldest) = self.take_oldest_waiting() {
            if let Err(still_waiting) = oldest.retry(&self) {
                self.waiting.borrow_mut().push_front(still_waiting);
                yield_now().await;
            }
        }
        self.is_retrying.set(false);
    }

    fn take_oldest_waiting(&self) -> Option<Box<dyn Retry>> {
        self.waiting.borrow_mut().pop_front()
    }
}
