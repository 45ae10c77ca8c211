//! Device I/O as a future that is safe to drop: the operations, not the future, own the buffer.
#![expect(unsafe_code)]

use std::cell::RefCell;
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

struct State<G> {
    unfinished: usize,
    failure: Option<IoError>,
    buffer: Option<Buffer>,
    returns_buffer: bool,
    guard: Option<G>,
    waker: Option<Waker>,
}

impl<G> State<G> {
    fn finish_one(state: &RefCell<Self>, result: Result<(), IoError>) {
        let mut this = state.borrow_mut();
        this.failure = this.failure.or(result.err());
        this.unfinished -= 1;
        if this.unfinished == 0 {
            let returns_buffer = this.returns_buffer;
            let released = (this.guard.take(), this.buffer.take_if(|_| !returns_buffer));
            let waker = this.waker.take();
            drop(this);
            drop(released);
            if let Some(waker) = waker {
                waker.wake();
            }
        }
    }
}

struct Step<G> {
    command: Command,
    state: Rc<RefCell<State<G>>>,
}

// SAFETY: the memory lies in the buffer, which the shared state keeps, untouched, until every step has completed.
unsafe impl<G: 'static> Operation for Step<G> {
    fn command(&self) -> Command {
        self.command
    }

    fn complete(self: Box<Self>, result: Result<(), IoError>) {
        State::finish_one(&self.state, result);
    }
}

/// I/O that has been submitted. `G` is a guard, such as a pin on the extents, that is dropped when the device is done.
/// A read gives its buffer back; a write releases it at once, whether or not the future is polled.
#[must_use]
pub struct Transfer<G>(Rc<RefCell<State<G>>>);

impl<G: 'static> Transfer<G> {
    pub fn read<'a, C: Channel>(buffer: Buffer, pieces: impl IntoIterator<Item = Piece<'a, C>>, guard: G) -> Self {
        let commands = Self::commands(&buffer, pieces, |offset, memory| Command::Read { offset, memory });
        Self::start(Some(buffer), true, commands, guard)
    }

    pub fn write<'a, C: Channel>(buffer: Buffer, pieces: impl IntoIterator<Item = Piece<'a, C>>, guard: G) -> Self {
        let commands = Self::commands(&buffer, pieces, |offset, memory| Command::Write { offset, memory });
        Self::start(Some(buffer), false, commands, guard)
    }

    pub fn flush<C: Channel>(channel: &C, guard: G) -> Self {
        Self::start(None, false, std::iter::once((channel, Command::Flush)), guard)
    }

    fn commands<'a, C: Channel, P: IntoIterator<Item = Piece<'a, C>>>(
        buffer: &Buffer,
        pieces: P,
        command: fn(u64, Memory) -> Command,
    ) -> impl Iterator<Item = (&'a C, Command)> + use<'a, C, P, G> {
        let (start, bytes) = (buffer.start(), buffer.bytes());
        pieces.into_iter().map(move |Piece { channel, device_offset, within_buffer: span }| {
            assert!(span.start < span.end && span.end <= bytes);
            // SAFETY: the span is inside the buffer, which `start` moves into the state before it takes a command.
            (channel, command(device_offset, unsafe { Memory::new(start.add(span.start), span.len()) }))
        })
    }

    fn start<'a, C: Channel>(
        buffer: Option<Buffer>,
        returns_buffer: bool,
        commands: impl Iterator<Item = (&'a C, Command)>,
        guard: G,
    ) -> Self {
        // The extra count keeps a step that completes inside `submit` from ending the transfer early.
        let state = State { unfinished: 1, failure: None, buffer, returns_buffer, guard: Some(guard), waker: None };
        let state = Rc::new(RefCell::new(state));
        for (channel, command) in commands {
            state.borrow_mut().unfinished += 1;
            channel.submit(Box::new(Step { command, state: state.clone() }));
        }
        State::finish_one(&state, Ok(()));
        Self(state)
    }
}

impl<G> Future for Transfer<G> {
    /// The buffer, for a read.
    type Output = Result<Option<Buffer>, IoError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.0.borrow_mut();
        if state.unfinished > 0 {
            state.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(state.failure.map_or_else(|| Ok(state.buffer.take()), Err))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BufferPool, PAGE_BYTES, Region};

    #[derive(Default)]
    struct Stalled(RefCell<Vec<Box<dyn FnOnce()>>>);

    impl Channel for Stalled {
        fn submit<O: Operation>(&self, operation: Box<O>) {
            self.0.borrow_mut().push(Box::new(|| operation.complete(Ok(()))));
        }
    }

    #[test]
    fn a_dropped_transfer_keeps_its_buffer_and_guard_until_the_device_is_done() {
        let pool = BufferPool::new(Region::heap(PAGE_BYTES).unwrap(), PAGE_BYTES);
        let (channel, guard) = (Stalled::default(), Rc::new(()));
        let pieces = [0..512, 512..1024].map(|span| Piece { channel: &channel, device_offset: 0, within_buffer: span });
        drop(Transfer::read(pool.try_acquire().unwrap(), pieces, guard.clone()));

        for complete in channel.0.take() {
            assert_eq!((pool.available(), Rc::strong_count(&guard)), (0, 2));
            complete();
        }
        assert_eq!((pool.available(), Rc::strong_count(&guard)), (1, 1));
    }
}
