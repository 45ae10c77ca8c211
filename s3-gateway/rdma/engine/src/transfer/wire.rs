//! The requests that a transfer has posted, and the buffers that belong to the NIC meanwhile.
//!
//! Invariants:
//! - A posted buffer leaves the wire only with its completion, or after the queue pair has been destroyed.
//! - The transfer holds one of its client's turns for each posted buffer, and at least one.
//! - Nothing is posted outside the token's window, or beyond the queue pair's depth.
#![expect(unsafe_code)]

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::{Buffer, BufferPool, spawn};
use kantele_token::Window;
use kantele_verbs::{Access, Device, MemoryRegion, Opcode, QueuePair, WorkRequest};

use super::link::{Lease, Link};
use crate::error::Error;

/// After this long without a completion, the peer counts as stalled.
const STALL_TIME: Duration = Duration::from_millis(100);
/// After this long, the transfer fails. The NIC's own retries end sooner, but a peer can stall without failing.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(4);

/// A pool whose buffers a device can use. Peers get no access to it.
pub struct RegisteredPool {
    /// Declared first, since it must go before the memory.
    region: MemoryRegion,
    pool: BufferPool,
}

impl RegisteredPool {
    pub fn new(device: &Arc<Device>, pool: BufferPool) -> Result<Self, Error> {
        let memory = pool.region();
        // SAFETY: the pool is dropped after the region, and the NIC touches only buffers that a wire owns.
        let region = unsafe { device.register(memory.start().as_ptr(), memory.bytes(), Access::Local) }?;
        Ok(Self { region, pool })
    }
}

struct Posted {
    buffer: Buffer,
    bytes: usize,
}

pub struct Completed {
    pub buffer: Buffer,
    pub posted_bytes: usize,
    /// The bytes as the NIC counted them. It counts nothing for a write.
    pub read_bytes: usize,
}

/// What the NIC may use.
struct Lent {
    /// Oldest first.
    in_flight: VecDeque<Posted>,
    memory: Rc<RegisteredPool>,
    lease: Lease,
}

/// End a wire with [`Wire::give_back`] or [`Wire::abandon`]. Merely dropped, it leaks what the NIC may still use.
pub struct Wire {
    link: Link,
    lent: ManuallyDrop<Lent>,
    /// What has not been posted yet.
    window: Window,
    last_progress: Instant,
    is_stalled: bool,
}

impl Wire {
    pub fn new(link: Link, lease: Lease, memory: Rc<RegisteredPool>, window: Window) -> Self {
        assert_eq!(matches!(link, Link::Dc(_)), lease.destination.is_some());
        let lent = Lent {
            in_flight: VecDeque::new(),
            memory,
            lease,
        };
        Self {
            link,
            lent: ManuallyDrop::new(lent),
            window,
            last_progress: Instant::now(),
            is_stalled: false,
        }
    }

    pub fn lease(&self) -> &Lease {
        &self.lent.lease
    }

    /// The thread's whole pool.
    pub fn pool(&self) -> &BufferPool {
        &self.lent.memory.pool
    }

    pub fn unposted_bytes(&self) -> u64 {
        self.window.bytes
    }

    pub fn is_idle(&self) -> bool {
        self.lent.in_flight.is_empty()
    }

    /// Whether the last look at the completions found the oldest request overdue.
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Whether one more request may be posted, within this depth and the client's turns. An idle wire has room. On
    /// any other, the answer holds only until the task next waits.
    pub fn has_room(&self, depth: usize) -> bool {
        let in_flight = self.lent.in_flight.len();
        in_flight < depth && self.lent.lease.turn.has_room_beyond(in_flight)
    }

    /// Moves a span of the buffer to or from the next bytes of the window. The wire must have room.
    pub fn post(&mut self, opcode: Opcode, buffer: Buffer, span: Range<usize>) -> Result<(), Error> {
        let bytes = span.len();
        assert!(span.end <= buffer.bytes());
        assert!(bytes as u64 <= self.window.bytes);
        assert!(self.lent.in_flight.len() < QueuePair::DEPTH as usize);
        let request = WorkRequest {
            opcode,
            local_start: buffer.start().wrapping_add(span.start),
            bytes: bytes.try_into().expect("buffers are small"),
            local_key: self.lent.memory.region.local_key(),
            remote_address: self.window.address,
            remote_key: self.window.key,
        };
        self.window.address += bytes as u64;
        self.window.bytes -= bytes as u64;
        if self.is_idle() {
            self.last_progress = Instant::now();
        }

        let lent = &mut *self.lent;
        lent.in_flight.push_back(Posted { buffer, bytes });
        lent.lease.turn.resize(lent.in_flight.len());
        // SAFETY: the buffer stays in `lent` until its completion, and all of `lent` until the queue pair is idle or
        // has been destroyed. The NIC refuses a buffer that is not from the registered pool.
        unsafe { self.link.queue_pair().post(&request, lent.lease.destination.as_ref()) }?;
        Ok(())
    }

    /// Takes the oldest request, if it has completed. Requests complete in order.
    pub fn take_completed(&mut self) -> Result<Option<Completed>, Error> {
        if self.is_idle() {
            return Ok(None);
        }
        let Some(read_bytes) = self.link.queue_pair().poll()? else {
            let waited = self.last_progress.elapsed();
            if waited > PROGRESS_TIMEOUT {
                return Err(Error::TimedOut);
            }
            self.is_stalled = waited > STALL_TIME;
            return Ok(None);
        };
        self.last_progress = Instant::now();
        self.is_stalled = false;

        let lent = &mut *self.lent;
        let posted = lent.in_flight.pop_front().expect("the wire is not idle");
        lent.lease.note_answer();
        lent.lease.turn.resize(lent.in_flight.len());
        Ok(Some(Completed {
            buffer: posted.buffer,
            posted_bytes: posted.bytes,
            read_bytes,
        }))
    }

    /// Keeps the link for another transfer. The wire is idle, and has met no error.
    pub fn give_back(self) {
        assert!(self.is_idle());
        let lent = ManuallyDrop::into_inner(self.lent);
        self.link.give_back(&lent.lease.adapter);
    }

    /// Has the queue pair destroyed, and frees the buffers after that, whether or not the result is awaited.
    /// The result resolves when the NIC touches nobody's memory for this wire any more.
    pub fn abandon(self) -> impl Future<Output = ()> {
        let Self { link, lent, .. } = self;
        let workshop = lent.lease.adapter.workshop.clone();
        drop(link);
        let destroyed = workshop.settled();
        let freeing = spawn(async move {
            destroyed.await;
            drop(ManuallyDrop::into_inner(lent));
        });
        freeing.detach();
        workshop.settled()
    }
}
