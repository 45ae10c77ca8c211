//! The requests that a transfer has posted, and the buffers that belong to the NIC meanwhile.
//!
//! A posted buffer leaves the wire only with its completion, or after the queue pair has been destroyed.
#![expect(unsafe_code)]

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::{Buffer, BufferPool, spawn};

use crate::Error;
use crate::engine::{DEPTH_MIN, Lease, Link, Pace};
use crate::token::Window;
use crate::verbs::{Device, Direction, MemoryRegion, QueuePair, Request};

/// For each completion. The NIC's own retries end sooner, but a peer can stall without failing.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(4);

/// A pool whose buffers a device can use. Peers get no access to it.
pub(crate) struct RegisteredPool {
    region: MemoryRegion,
    pool: BufferPool,
}

impl RegisteredPool {
    pub fn new(device: &Arc<Device>, pool: BufferPool) -> Result<Self, Error> {
        // SAFETY: the pool is dropped after the region, and the NIC touches only buffers that a wire owns.
        let region = unsafe { device.register(pool.region().start().as_ptr(), pool.region().bytes(), false) }?;
        Ok(Self { region, pool })
    }
}

pub(crate) struct Completed {
    pub buffer: Buffer,
    pub posted_bytes: usize,
    /// As the NIC counted them. It counts nothing for a write.
    pub read_bytes: usize,
}

/// What the NIC may use.
struct Lent {
    /// With the bytes that were posted of each, oldest first.
    in_flight: VecDeque<(Buffer, usize)>,
    memory: Rc<RegisteredPool>,
    lease: Lease,
}

/// End it with [`Wire::give_back`] or [`Wire::abandon`]. Merely dropped, it leaks what the NIC may still use.
pub(crate) struct Wire {
    link: Link,
    lent: ManuallyDrop<Lent>,
    /// What has not been posted yet.
    window: Window,
    pace: Option<Rc<Pace>>,
    is_answered: bool,
    last_progress: Instant,
}

impl Wire {
    pub fn new(link: Link, memory: Rc<RegisteredPool>, window: Window, lease: Lease) -> Self {
        let lent = ManuallyDrop::new(Lent {
            in_flight: VecDeque::new(),
            memory,
            lease,
        });
        Self {
            link,
            lent,
            window,
            pace: None,
            is_answered: false,
            last_progress: Instant::now(),
        }
    }

    pub fn lease(&self) -> &Lease {
        &self.lent.lease
    }

    pub fn pool(&self) -> &BufferPool {
        &self.lent.memory.pool
    }

    pub fn unposted_bytes(&self) -> u64 {
        self.window.bytes
    }

    pub fn is_idle(&self) -> bool {
        self.lent.in_flight.is_empty()
    }

    /// Lets a download have more requests in flight than [`DEPTH_MIN`].
    pub fn follow(&mut self, pace: Rc<Pace>) {
        self.pace = Some(pace);
    }

    pub fn has_room(&self) -> bool {
        let depth = match &self.pace {
            Some(pace) if !self.pool().is_short() => pace.writes_max(),
            _ => DEPTH_MIN,
        };
        self.lent.in_flight.len() < depth
    }

    /// Moves a span of the buffer to or from the next bytes of the window.
    pub fn post(&mut self, direction: Direction, buffer: Buffer, span: Range<usize>) -> Result<(), Error> {
        assert!(span.end <= buffer.bytes() && span.len() as u64 <= self.window.bytes);
        assert!(self.lent.in_flight.len() < QueuePair::DEPTH as usize);
        let request = Request {
            direction,
            local: buffer.start().wrapping_add(span.start),
            bytes: span.len().try_into().expect("buffers are small"),
            local_key: self.lent.memory.region.local_key(),
            remote: self.window.address,
            remote_key: self.window.key,
        };
        if self.is_idle() {
            self.last_progress = Instant::now();
        }
        self.lent.in_flight.push_back((buffer, span.len()));
        self.window.address += span.len() as u64;
        self.window.bytes -= span.len() as u64;
        // SAFETY: the buffer stays in `lent` until its completion, and all of `lent` until the queue pair is idle or
        // has been destroyed. The NIC refuses a buffer that is not from the registered pool.
        unsafe {
            self.link
                .queue_pair()
                .post(&request, self.lent.lease.destination.as_ref())
        }
    }

    /// The oldest request, if it has completed. Requests complete in order.
    pub fn take_completed(&mut self) -> Result<Option<Completed>, Error> {
        if self.is_idle() {
            return Ok(None);
        }
        let Some(read_bytes) = self.link.queue_pair().poll()? else {
            return if self.last_progress.elapsed() > PROGRESS_TIMEOUT {
                Err(Error::TimedOut)
            } else {
                Ok(None)
            };
        };
        if !self.is_answered {
            self.is_answered = true;
            self.lent.lease.note_answer();
            if let Some(pace) = &self.pace {
                pace.note_answer();
            }
        }
        self.last_progress = Instant::now();
        let (buffer, posted_bytes) = self.lent.in_flight.pop_front().expect("the wire is not idle");
        Ok(Some(Completed {
            buffer,
            posted_bytes,
            read_bytes,
        }))
    }

    /// Keeps the link for another transfer. The wire is idle, and has met no error.
    pub fn give_back(self) {
        assert!(self.is_idle());
        ManuallyDrop::into_inner(self.lent).lease.give_back(self.link);
    }

    /// Has the queue pair destroyed, and frees the buffers after that, whether or not the result is awaited.
    /// The result resolves when the NIC touches nobody's memory for this wire any more.
    pub fn abandon(self) -> impl Future<Output = ()> {
        let Self { link, lent, .. } = self;
        let workshop = lent.lease.adapter.workshop.clone();
        drop(link);
        let destroyed = workshop.settled();
        spawn(async move {
            destroyed.await;
            drop(ManuallyDrop::into_inner(lent));
        })
        .detach();
        workshop.settled()
    }
}
