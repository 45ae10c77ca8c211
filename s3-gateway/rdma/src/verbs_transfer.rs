//! RDMA READs and WRITEs between pool buffers and a client's window, several buffers at a time.
#![expect(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, Stream, StreamExt};
use kantele_runtime::{Buffer, BufferPool, yield_now};

use crate::Error;
use crate::engine::{Lease, Link};
use crate::token::Window;
use crate::verbs::{Device, Direction, MemoryRegion, QueuePair, Request};

const IN_FLIGHT_MAX: usize = 4;
const _: () = assert!(IN_FLIGHT_MAX <= QueuePair::DEPTH as usize);
/// For each completion. The NIC's own retries end sooner, but a peer can stall without failing.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(4);

/// A pool whose buffers a device can use. Peers get no access to it.
pub(crate) struct RegisteredPool {
    region: MemoryRegion,
    pool: BufferPool,
}

impl RegisteredPool {
    pub fn new(device: &Arc<Device>, pool: BufferPool) -> Result<Self, Error> {
        // SAFETY: the pool is dropped after the region, and the NIC touches only buffers that a transfer owns.
        let region = unsafe { device.register(pool.region().start().as_ptr(), pool.region().bytes(), false) }?;
        Ok(Self { region, pool })
    }
}

/// Dropping it before it has finished destroys the queue pair, and only then frees the buffers. So a failed, late or
/// abandoned transfer touches nobody's memory afterwards.
pub struct Transfer {
    // The order of these three is what makes that true.
    link: Link,
    in_flight: VecDeque<(Buffer, usize)>,
    memory: Rc<RegisteredPool>,
    /// What has not been posted yet.
    window: Window,
    last_progress: Instant,
    lease: Lease,
}

impl Transfer {
    pub(crate) fn new(link: Link, memory: Rc<RegisteredPool>, window: Window, lease: Lease) -> Self {
        Self { link, in_flight: VecDeque::new(), memory, window, last_progress: Instant::now(), lease }
    }

    fn post(&mut self, direction: Direction, buffer: Buffer, span: Range<usize>) -> Result<(), Error> {
        assert!(span.end <= buffer.bytes() && span.len() as u64 <= self.window.bytes);
        let request = Request {
            direction,
            local: buffer.start().wrapping_add(span.start),
            bytes: span.len().try_into().expect("buffers are small"),
            local_key: self.memory.region.local_key(),
            remote: self.window.address,
            remote_key: self.window.key,
        };
        if self.in_flight.is_empty() {
            self.last_progress = Instant::now();
        }
        self.in_flight.push_back((buffer, span.len()));
        self.window.address += span.len() as u64;
        self.window.bytes -= span.len() as u64;
        let (queue_pair, destination) = self.link.parts();
        // SAFETY: the buffer stays in `in_flight` until its completion, or until the link has been dropped. The NIC
        // refuses one that is not from the registered pool.
        unsafe { queue_pair.post(&request, destination) }
    }

    /// Requests complete in order.
    fn take_completed(&mut self) -> Result<Option<(Buffer, usize, usize)>, Error> {
        match self.link.parts().0.poll()? {
            Some(got) => {
                self.last_progress = Instant::now();
                Ok(self.in_flight.pop_front().map(|(buffer, wanted)| (buffer, wanted, got)))
            }
            None if !self.in_flight.is_empty() && self.last_progress.elapsed() > PROGRESS_TIMEOUT => {
                Err(Error::TimedOut)
            }
            None => Ok(None),
        }
    }

    pub async fn write<E: From<Error>>(
        mut self,
        chunks: impl Stream<Item = Result<(Buffer, Range<usize>), E>>,
    ) -> Result<(), E> {
        let (mut chunks, mut failure) = (pin!(chunks.fuse()), None);
        // After a failure of the source too, what is on the wire lands before the client hears of the end.
        while !((chunks.is_done() || failure.is_some()) && self.in_flight.is_empty()) {
            // Only this task releases the buffers in flight, so it must not sleep while there are any.
            let next = match self.in_flight.len() {
                _ if failure.is_some() => None,
                0 => chunks.next().await,
                1..IN_FLIGHT_MAX => chunks.next().now_or_never().flatten(),
                _ => None,
            };
            match next {
                Some(Ok((buffer, span))) => self.post(Direction::Write, buffer, span)?,
                Some(Err(error)) => failure = Some(error),
                None => {}
            }
            if self.take_completed()?.is_none() {
                yield_now().await;
            }
        }
        self.finish();
        failure.map_or(Ok(()), Err)
    }

    pub async fn read(&mut self) -> Result<Option<(Buffer, usize)>, Error> {
        while self.window.bytes > 0 && self.in_flight.len() < IN_FLIGHT_MAX {
            let pool = &self.memory.pool;
            if !self.in_flight.is_empty() && pool.is_short() {
                break;
            }
            let buffer = pool.acquire().await;
            let bytes = kantele_runtime::to_usize(self.window.bytes).min(buffer.bytes());
            self.post(Direction::Read, buffer, 0..bytes)?;
        }
        while !self.in_flight.is_empty() {
            yield_now().await;
            match self.take_completed()? {
                Some((buffer, wanted, got)) if got == wanted => return Ok(Some((buffer, got))),
                Some((_, wanted, got)) => return Err(Error::Short { wanted, got }),
                None => {}
            }
        }
        Ok(None)
    }

    pub fn finish(self) {
        if self.in_flight.is_empty() {
            self.lease.give_back(self.link);
        }
    }
}
