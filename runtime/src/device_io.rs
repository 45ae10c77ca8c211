//! Device I/O as a future that is safe to drop: the operations, not the future, own the buffer.
#![expect(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use crate::{Buffer, Channel, Command, IoError, Memory, Operation};

/// One part of a buffer, and where it lies on a device.
pub struct Piece<'a, C> {
    pub channel: &'a C,
    pub device_offset: u64,
    pub within_buffer: Range<usize>,
}

/// What a transfer holds until the device is done with it, such as a pin on the extents.
pub trait Guard: 'static {
    /// The device is past its deadline with all that is left of the transfer.
    fn give_up(&mut self) {}
}

struct State<G> {
    unfinished: usize,
    /// Those of the unfinished steps that are past their deadline.
    overdue: usize,
    failure: Option<IoError>,
    buffer: Option<Buffer>,
    returns_buffer: bool,
    guard: Option<G>,
    waker: Option<Waker>,
}

impl<G: Guard> State<G> {
    /// Applies a step's news, and ends the wait when no step is left that may still be on time.
    fn update(state: &RefCell<Self>, change: impl FnOnce(&mut Self)) {
        let mut this = state.borrow_mut();
        change(&mut this);
        if this.unfinished > this.overdue {
            return;
        }
        let mut released = (None, None);
        if this.unfinished == 0 {
            let returns_buffer = this.returns_buffer && this.failure.is_none();
            released = (this.guard.take(), this.buffer.take_if(|_| !returns_buffer));
        } else {
            this.guard.iter_mut().for_each(G::give_up);
            this.buffer.iter().for_each(Buffer::strand);
        }
        let waker = this.waker.take();
        drop(this);
        drop(released);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

struct Step<G> {
    command: Command,
    is_overdue: Cell<bool>,
    state: Rc<RefCell<State<G>>>,
}

// SAFETY: the memory lies in the buffer, which the shared state keeps, untouched, until every step has completed.
unsafe impl<G: Guard> Operation for Step<G> {
    fn command(&self) -> Command {
        self.command
    }

    fn complete(self: Box<Self>, result: Result<(), IoError>) {
        State::update(&self.state, |state| {
            state.failure = state.failure.or(result.err());
            state.unfinished -= 1;
            state.overdue -= usize::from(self.is_overdue.get());
        });
    }

    fn give_up(&self) {
        self.is_overdue.set(true);
        State::update(&self.state, |state| {
            state.failure = Some(IoError::TimedOut);
            state.overdue += 1;
        });
    }
}

/// I/O that has been submitted. It fails at the device's deadline, but keeps its guard until the device is done.
/// A read gives its buffer back; a write releases it at once, whether or not the future is polled.
#[must_use]
pub struct DeviceIo<G>(Rc<RefCell<State<G>>>);

impl<G: Guard> DeviceIo<G> {
    pub fn read<'a, C: Channel>(buffer: Buffer, pieces: impl IntoIterator<Item = Piece<'a, C>>, guard: G) -> Self {
        let commands = Self::commands(&buffer, pieces, |offset, memory| Command::Read { offset, memory });
        Self::start(Some(buffer), true, commands, guard)
    }

    pub fn write<'a, C: Channel>(buffer: Buffer, pieces: impl IntoIterator<Item = Piece<'a, C>>, guard: G) -> Self {
        let commands = Self::commands(&buffer, pieces, |offset, memory| Command::Write { offset, memory });
        Self::start(Some(buffer), false, commands, guard)
    }

    /// For commands that name no memory.
    pub fn without_data<'a, C: Channel>(commands: impl Iterator<Item = (&'a C, Command)>, guard: G) -> Self {
        let commands = commands.inspect(|(_, command)| {
            assert!(!matches!(command, Command::Read { .. } | Command::Write { .. }));
        });
        Self::start(None, false, commands, guard)
    }

    fn commands<'a, C: Channel, P: IntoIterator<Item = Piece<'a, C>>>(
        buffer: &Buffer,
        pieces: P,
        command: fn(u64, Memory) -> Command,
    ) -> impl Iterator<Item = (&'a C, Command)> + use<'a, C, P, G> {
        let (start, bytes) = (buffer.start(), buffer.bytes());
        pieces.into_iter().map(
            move |Piece {
                      channel,
                      device_offset,
                      within_buffer: span,
                  }| {
                assert!(span.start < span.end && span.end <= bytes);
                // SAFETY: the span is inside the buffer, which `start` moves into the state before it takes a command.
                (
                    channel,
                    command(device_offset, unsafe { Memory::new(start.add(span.start), span.len()) }),
                )
            },
        )
    }

    fn start<'a, C: Channel>(
        buffer: Option<Buffer>,
        returns_buffer: bool,
        commands: impl Iterator<Item = (&'a C, Command)>,
        guard: G,
    ) -> Self {
        // The extra count keeps a step that completes inside `submit` from ending the transfer early.
        let state = State {
            unfinished: 1,
            overdue: 0,
            failure: None,
            buffer,
            returns_buffer,
            guard: Some(guard),
            waker: None,
        };
        let state = Rc::new(RefCell::new(state));
        for (channel, command) in commands {
            state.borrow_mut().unfinished += 1;
            channel.submit(Box::new(Step {
                command,
                is_overdue: Cell::new(false),
                state: state.clone(),
            }));
        }
        State::update(&state, |state| state.unfinished -= 1);
        Self(state)
    }
}

impl<G> Future for DeviceIo<G> {
    /// The buffer, for a read.
    type Output = Result<Option<Buffer>, IoError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.0.borrow_mut();
        if state.unfinished > state.overdue {
            state.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(state.failure.map_or_else(|| Ok(state.buffer.take()), Err))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::{BufferPool, PAGE_BYTES, Region, Stranded};

    impl Guard for Rc<()> {}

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
            assert_eq!((pool.available(), Rc::strong_count(guard)), (0, 2));
            complete();
        }
        assert_eq!((pool.available(), Rc::strong_count(guard)), (1, 1));
    }

    #[test]
    fn a_dropped_transfer_keeps_its_buffer_and_guard_until_the_device_is_done() {
        let pool = BufferPool::new(Region::heap(PAGE_BYTES).unwrap(), PAGE_BYTES);
        let (channel, guard) = (Stalled::default(), Rc::new(()));
        drop(read_in_two_pieces(&channel, pool.try_acquire().unwrap(), &guard));
        assert_held_until_the_last_completion(&channel, &pool, &guard);
    }

    #[test]
    fn an_overdue_transfer_fails_with_those_who_wait_for_its_buffer() {
        let pool = BufferPool::new(Region::heap(PAGE_BYTES).unwrap(), PAGE_BYTES);
        let (channel, guard) = (
            Stalled {
                gives_up: true,
                ..Stalled::default()
            },
            Rc::new(()),
        );
        let buffer = pool.try_acquire().unwrap();
        let mut waiter = Box::pin(pool.acquire());
        assert!((&mut waiter).now_or_never().is_none());

        let mut transfer = read_in_two_pieces(&channel, buffer, &guard);
        assert_eq!((&mut transfer).now_or_never().unwrap().err(), Some(IoError::TimedOut));
        assert_eq!(waiter.now_or_never().unwrap().err(), Some(Stranded));
        assert_eq!(pool.acquire().now_or_never().unwrap().err(), Some(Stranded));
        assert_held_until_the_last_completion(&channel, &pool, &guard);
        assert!(!pool.is_stranded());
    }
}
