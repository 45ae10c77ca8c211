//! Device I/O as a future that is safe to drop: the operations, not the future, own the buffer.
//!
//! One [`DeviceIo`] is made of *steps*, each of which is one operation on one channel.
//!
//! Invariants:
//! - The buffer or the foreign span, and the guard, are held until every step has completed, even past the deadline.
//! - The overdue steps are among the unfinished ones.
//! - The future is ready once no step is left that may still be on time.
#![expect(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use crate::buffer::Buffer;
use crate::device::{Channel, Command, IoError, Memory, Operation};
use crate::foreign_span::ForeignSpan;

/// One part of a buffer, and where that part lies on a device.
pub struct Piece<'a, C> {
    pub channel: &'a C,
    pub device_offset: u64,
    pub within_buffer: Range<usize>,
}

/// What a [`DeviceIo`] holds until the device is done with it, such as a pin on the extents.
pub trait Guard: 'static {
    /// Tells the guard that every unfinished step is past the device's deadline.
    fn give_up(&mut self) {}
}

/// What becomes of the buffer after a success.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Afterwards {
    ReturnBuffer,
    ReleaseBuffer,
}

/// What the future and its steps share.
struct Progress<G> {
    unfinished: usize,
    /// Those of the unfinished steps that are past their deadline.
    overdue: usize,
    failure: Option<IoError>,
    buffer: Option<Buffer>,
    /// The memory of a read that has no buffer.
    foreign: Option<Rc<ForeignSpan>>,
    afterwards: Afterwards,
    guard: Option<G>,
    waker: Option<Waker>,
}

impl<G> Progress<G> {
    /// Whether some step may still complete on time.
    fn is_pending(&self) -> bool {
        debug_assert!(self.overdue <= self.unfinished);
        self.unfinished > self.overdue
    }
}

impl<G: Guard> Progress<G> {
    /// Applies a step's news, and ends the wait when no step is left that may still be on time.
    fn update(shared: &RefCell<Self>, change: impl FnOnce(&mut Self)) {
        let mut progress = shared.borrow_mut();
        change(&mut progress);
        if progress.is_pending() {
            return;
        }

        let mut released_guard = None;
        let mut released_buffer = None;
        if progress.unfinished > 0 {
            progress.give_up();
        } else {
            released_guard = progress.guard.take();
            if progress.afterwards == Afterwards::ReleaseBuffer || progress.failure.is_some() {
                released_buffer = progress.buffer.take();
            }
        }
        let waker = progress.waker.take();

        // Releasing runs other modules' code, so the borrow ends first.
        drop(progress);
        drop(released_guard);
        drop(released_buffer);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Tells the guard and the buffer's pool that the device keeps them past its deadline.
    fn give_up(&mut self) {
        if let Some(guard) = &mut self.guard {
            guard.give_up();
        }
        if let Some(buffer) = &self.buffer {
            buffer.strand();
        }
    }
}

struct Step<G> {
    command: Command,
    is_overdue: Cell<bool>,
    progress: Rc<RefCell<Progress<G>>>,
}

// SAFETY: the memory lies in the buffer or the foreign span, which `Progress` keeps until every step has completed.
unsafe impl<G: Guard> Operation for Step<G> {
    fn command(&self) -> Command {
        self.command
    }

    fn complete(self: Box<Self>, result: Result<(), IoError>) {
        Progress::update(&self.progress, |progress| {
            if progress.failure.is_none() {
                progress.failure = result.err();
            }
            progress.unfinished -= 1;
            if self.is_overdue.get() {
                progress.overdue -= 1;
            }
        });
    }

    fn give_up(&self) {
        debug_assert!(!self.is_overdue.get(), "an operation is given up at most once");
        self.is_overdue.set(true);
        Progress::update(&self.progress, |progress| {
            progress.failure = Some(IoError::TimedOut);
            progress.overdue += 1;
        });
    }

    /// Nobody can tell whose fault a failure on foreign memory is. The reader finds out, by reading into a buffer.
    fn has_lost_memory(&self) -> bool {
        self.progress.borrow().foreign.is_some()
    }
}

fn memory_of(buffer: &Buffer) -> Memory {
    // SAFETY: the value is used only for the commands of an I/O that owns the buffer.
    unsafe { Memory::new(buffer.start(), buffer.bytes()) }
}

fn read_command(offset: u64, memory: Memory) -> Command {
    Command::Read { offset, memory }
}

fn write_command(offset: u64, memory: Memory) -> Command {
    Command::Write { offset, memory }
}

/// I/O that has been submitted. It fails at the device's deadline, but keeps its guard until the device is done.
#[must_use]
pub struct DeviceIo<G>(Rc<RefCell<Progress<G>>>);

impl<G: Guard> DeviceIo<G> {
    /// Reads each piece into the buffer. The future gives the buffer back.
    pub fn read<'a, C: Channel>(buffer: Buffer, pieces: impl IntoIterator<Item = Piece<'a, C>>, guard: G) -> Self {
        let commands = Self::commands(memory_of(&buffer), pieces, read_command);
        Self::start(Some(buffer), None, Afterwards::ReturnBuffer, commands, guard)
    }

    /// Reads each piece into another process's memory. The devices must take any memory.
    pub fn read_foreign<'a, C: Channel>(
        span: Rc<ForeignSpan>,
        pieces: impl IntoIterator<Item = Piece<'a, C>>,
        guard: G,
    ) -> Self {
        let commands = Self::commands(span.memory(), pieces, read_command);
        Self::start(None, Some(span), Afterwards::ReleaseBuffer, commands, guard)
    }

    /// Writes each piece of the buffer. The last completion releases the buffer, whether or not the future is polled.
    pub fn write<'a, C: Channel>(buffer: Buffer, pieces: impl IntoIterator<Item = Piece<'a, C>>, guard: G) -> Self {
        let commands = Self::commands(memory_of(&buffer), pieces, write_command);
        Self::start(Some(buffer), None, Afterwards::ReleaseBuffer, commands, guard)
    }

    /// Submits commands that name no memory, such as flushes.
    pub fn without_data<'a, C: Channel>(commands: impl Iterator<Item = (&'a C, Command)>, guard: G) -> Self {
        let commands = commands.inspect(|(_, command)| {
            assert!(!matches!(command, Command::Read { .. } | Command::Write { .. }));
        });
        Self::start(None, None, Afterwards::ReleaseBuffer, commands, guard)
    }

    /// Turns each piece of the I/O's memory into a command for its channel.
    fn commands<'a, C: Channel, P: IntoIterator<Item = Piece<'a, C>>>(
        whole: Memory,
        pieces: P,
        make_command: fn(u64, Memory) -> Command,
    ) -> impl Iterator<Item = (&'a C, Command)> + use<'a, C, P, G> {
        pieces.into_iter().map(move |piece| {
            let span = piece.within_buffer;
            assert!(span.start < span.end);
            assert!(span.end <= whole.bytes());
            // SAFETY: the span is inside the memory, whose owner `start` moves into `Progress` before it takes a command.
            let memory = unsafe { Memory::new(whole.start().add(span.start), span.len()) };
            (piece.channel, make_command(piece.device_offset, memory))
        })
    }

    fn start<'a, C: Channel>(
        buffer: Option<Buffer>,
        foreign: Option<Rc<ForeignSpan>>,
        afterwards: Afterwards,
        commands: impl Iterator<Item = (&'a C, Command)>,
        guard: G,
    ) -> Self {
        let progress = Rc::new(RefCell::new(Progress {
            // This extra count keeps a step that completes inside `submit` from ending the whole I/O early.
            unfinished: 1,
            overdue: 0,
            failure: None,
            buffer,
            foreign,
            afterwards,
            guard: Some(guard),
            waker: None,
        }));
        for (channel, command) in commands {
            progress.borrow_mut().unfinished += 1;
            channel.submit(Box::new(Step {
                command,
                is_overdue: Cell::new(false),
                progress: progress.clone(),
            }));
        }
        Progress::update(&progress, |progress| progress.unfinished -= 1);
        Self(progress)
    }
}

impl<G> DeviceIo<G> {
    /// Whether the future is ready.
    pub fn has_ended(&self) -> bool {
        !self.0.borrow().is_pending()
    }
}

impl<G> Future for DeviceIo<G> {
    /// A read that has succeeded gives its buffer.
    type Output = Result<Option<Buffer>, IoError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut progress = self.0.borrow_mut();
        if progress.is_pending() {
            progress.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        match progress.failure {
            Some(cause) => Poll::Ready(Err(cause)),
            None => Poll::Ready(Ok(progress.buffer.take())),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::{BufferPool, PAGE_BYTES, Region, Stranded};

    impl Guard for Rc<()> {}

    /// A channel whose operations complete only when the test says so.
    #[derive(Default)]
    struct Stalled {
        gives_up: bool,
        completions: RefCell<Vec<Box<dyn FnOnce()>>>,
    }

    impl Channel for Stalled {
        fn submit<O: Operation>(&self, operation: Box<O>) {
            if self.gives_up {
                operation.give_up();
            }
            self.completions
                .borrow_mut()
                .push(Box::new(|| operation.complete(Ok(()))));
        }
    }

    fn read_in_two_pieces(channel: &Stalled, buffer: Buffer, guard: &Rc<()>) -> DeviceIo<Rc<()>> {
        let pieces = [0..512, 512..1024].map(|span| Piece {
            channel,
            device_offset: 0,
            within_buffer: span,
        });
        DeviceIo::read(buffer, pieces, guard.clone())
    }

    fn assert_held_until_the_last_completion(channel: &Stalled, pool: &BufferPool, guard: &Rc<()>) {
        for complete in channel.completions.take() {
            assert_eq!(pool.available(), 0);
            assert_eq!(Rc::strong_count(guard), 2);
            complete();
        }
        assert_eq!(pool.available(), 1);
        assert_eq!(Rc::strong_count(guard), 1);
    }

    #[test]
    fn a_dropped_read_keeps_its_buffer_and_guard_until_the_device_is_done() {
        let pool = BufferPool::new(Region::heap(PAGE_BYTES).unwrap(), PAGE_BYTES);
        let channel = Stalled::default();
        let guard = Rc::new(());
        drop(read_in_two_pieces(&channel, pool.try_acquire().unwrap(), &guard));
        assert_held_until_the_last_completion(&channel, &pool, &guard);
    }

    #[test]
    fn an_overdue_read_fails_with_those_who_wait_for_its_buffer() {
        let pool = BufferPool::new(Region::heap(PAGE_BYTES).unwrap(), PAGE_BYTES);
        let channel = Stalled {
            gives_up: true,
            ..Stalled::default()
        };
        let guard = Rc::new(());
        let buffer = pool.try_acquire().unwrap();
        let mut waiter = Box::pin(pool.acquire());
        assert!((&mut waiter).now_or_never().is_none());

        let mut read = read_in_two_pieces(&channel, buffer, &guard);
        assert_eq!((&mut read).now_or_never().unwrap().err(), Some(IoError::TimedOut));
        assert_eq!(waiter.now_or_never().unwrap().err(), Some(Stranded));
        assert_eq!(pool.acquire().now_or_never().unwrap().err(), Some(Stranded));
        assert_held_until_the_last_completion(&channel, &pool, &guard);
        assert!(!pool.is_stranded());
    }
}
