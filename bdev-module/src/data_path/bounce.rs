//! Buffers for devices that cannot reach client memory, and how the sessions of one thread share them.
//!
//! A session takes buffers freely until the thread's pool is short. The rest of the pool is a reserve, for sessions that
//! have no buffer. Those get one each, in turn: a session first waits in the line of its own process, and the first of
//! each process waits in the thread's line. So neither the order of polling nor a crowd of sessions decides who is served.
//!
//! Invariants:
//! - A session holds at most [`SESSION_BUFFERS_MAX`] buffers.
//! - A process holds at most [`PROCESS_RESERVED_MAX`] buffers of the reserve, over all of its sessions. That counts the
//!   buffers that a device has kept after their sessions ended. So one process never empties the pool.
//! - A session stands in line only while it keeps asking for a buffer, so no line waits for a session that has left.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use gusli_wire::Failure;
use kantele_runtime::{Buffer, BufferPool, OutOfMemory, Region};

use super::per_process::PerProcess;
use crate::peer::ProcessId;

pub const BOUNCE_BUFFER_BYTES: usize = 64 << 10;
const POOL_BUFFERS: usize = 256;
/// The pool counts as short when a quarter of it is left.
const RESERVE_BUFFERS: usize = POOL_BUFFERS / 4;
const SESSION_BUFFERS_MAX: usize = 64;
const PROCESS_RESERVED_MAX: usize = RESERVE_BUFFERS / 2;

const _: () = assert!(SESSION_BUFFERS_MAX <= POOL_BUFFERS - RESERVE_BUFFERS);

/// Allocates memory that the device can use.
pub type Allocate = fn(usize) -> Result<Region, OutOfMemory>;

/// Tells the sessions of one thread apart.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Ticket(u64);

/// Sessions that wait for a buffer, in the order of their arrival.
#[derive(Default)]
struct Line(RefCell<VecDeque<Ticket>>);

impl Line {
    fn join(&self, ticket: Ticket) {
        self.0.borrow_mut().push_back(ticket);
    }

    fn is_led_by(&self, ticket: Ticket) -> bool {
        self.0.borrow().front() == Some(&ticket)
    }

    fn leave(&self, ticket: Ticket) {
        let mut line = self.0.borrow_mut();
        let place = line.iter().position(|&waiting| waiting == ticket);
        line.remove(place.expect("the session stands in this line"));
    }
}

/// What the sessions of one thread share.
#[derive(Default)]
struct ThreadBuffers {
    /// Allocated when it is first needed.
    pool: OnceCell<BufferPool>,
    /// The first waiting session of each process.
    line: Line,
    processes: PerProcess<ProcessShare>,
    tickets_issued: Cell<u64>,
}

impl ThreadBuffers {
    fn current() -> &'static Self {
        thread_local! {
            // Never freed: when a thread ends, the allocator that the pool came from may be gone.
            static BUFFERS: &'static ThreadBuffers = Box::leak(Box::default());
        }
        BUFFERS.with(|buffers| *buffers)
    }

    #[inline]
    fn pool(&self, allocate: Allocate) -> Result<&BufferPool, Failure> {
        if let Some(pool) = self.pool.get() {
            return Ok(pool);
        }
        match allocate(POOL_BUFFERS * BOUNCE_BUFFER_BYTES) {
            Ok(region) => Ok(self.pool.get_or_init(|| BufferPool::new(region, BOUNCE_BUFFER_BYTES))),
            Err(error) => {
                log::error!("{error}");
                Err(Failure::Internal)
            }
        }
    }
}

/// One process's part of a thread's reserve.
#[derive(Default)]
struct ProcessShare {
    reserved: Cell<usize>,
    /// How many of the reserved buffers a device has kept past its deadline.
    stranded: Cell<usize>,
    line: Line,
}

/// Counts a buffer of the reserve against a process, until it is dropped.
struct ReserveClaim {
    process: Rc<ProcessShare>,
    is_stranded: Cell<bool>,
}

impl ReserveClaim {
    fn new(process: &Rc<ProcessShare>) -> Self {
        debug_assert!(process.reserved.get() < PROCESS_RESERVED_MAX);
        process.reserved.update(|count| count + 1);
        Self {
            process: process.clone(),
            is_stranded: Cell::new(false),
        }
    }
}

impl Drop for ReserveClaim {
    fn drop(&mut self) {
        self.process.reserved.update(|count| count - 1);
        if self.is_stranded.get() {
            self.process.stranded.update(|count| count - 1);
        }
    }
}

/// A buffer that one transfer holds. Dropping it gives it back to the pool.
pub struct BounceBuffer {
    pub buffer: Buffer,
    /// Set for a buffer of the reserve.
    claim: Option<ReserveClaim>,
}

impl BounceBuffer {
    /// Notes that a device has kept this buffer past its deadline, so that nobody waits for it.
    pub fn strand(&self) {
        self.buffer.strand();
        if let Some(claim) = &self.claim
            && !claim.is_stranded.replace(true)
        {
            claim.process.stranded.update(|count| count + 1);
        }
    }
}

/// The lines in which a session stands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Waiting {
    No,
    InProcessLine,
    /// The session leads its process's line, and stands for the process in the thread's line.
    InBothLines,
}

/// One session's way to its thread's bounce buffers.
pub struct BounceShare {
    thread: &'static ThreadBuffers,
    process: Rc<ProcessShare>,
    allocate: Allocate,
    ticket: Ticket,
    waiting: Waiting,
    /// The buffers of the transfers that the session is waiting for.
    held: usize,
}

impl BounceShare {
    /// The share of a new session of this process, on the calling thread.
    pub fn new(pid: ProcessId, allocate: Allocate) -> Self {
        let thread = ThreadBuffers::current();
        thread.tickets_issued.update(|count| count + 1);
        Self {
            thread,
            process: thread.processes.of(pid),
            allocate,
            ticket: Ticket(thread.tickets_issued.get()),
            waiting: Waiting::No,
            held: 0,
        }
    }

    /// Takes a buffer, or returns `None` if the session has to wait.
    /// A session that waits asks again on its next poll, or else calls [`BounceShare::stop_waiting`].
    #[inline]
    pub fn try_take(&mut self) -> Result<Option<BounceBuffer>, Failure> {
        debug_assert!(self.held <= SESSION_BUFFERS_MAX);
        if self.held == SESSION_BUFFERS_MAX {
            return Ok(None);
        }
        let pool = self.thread.pool(self.allocate)?;
        let taken = match pool.try_acquire_spare() {
            Some(buffer) => Some(BounceBuffer { buffer, claim: None }),
            // The session can go on when one of its own buffers is back.
            None if self.held > 0 => None,
            None => self.try_take_reserved(pool)?,
        };
        if taken.is_some() {
            self.held += 1;
            self.stop_waiting();
        }
        Ok(taken)
    }

    /// Takes a buffer of the reserve if it is this session's turn, and otherwise keeps the session in line.
    fn try_take_reserved(&mut self, pool: &BufferPool) -> Result<Option<BounceBuffer>, Failure> {
        let has_lost_share = self.process.stranded.get() == PROCESS_RESERVED_MAX;
        if has_lost_share || pool.is_stranded() {
            // No buffer that this session could get is expected back.
            return Err(Failure::DeviceFault);
        }
        if self.waiting == Waiting::No {
            self.process.line.join(self.ticket);
            self.waiting = Waiting::InProcessLine;
        }
        if self.waiting == Waiting::InProcessLine {
            let has_whole_share = self.process.reserved.get() == PROCESS_RESERVED_MAX;
            if has_whole_share || !self.process.line.is_led_by(self.ticket) {
                return Ok(None);
            }
            self.thread.line.join(self.ticket);
            self.waiting = Waiting::InBothLines;
        }
        if !self.thread.line.is_led_by(self.ticket) {
            return Ok(None);
        }
        let Some(buffer) = pool.try_acquire() else {
            return Ok(None);
        };
        let claim = Some(ReserveClaim::new(&self.process));
        Ok(Some(BounceBuffer { buffer, claim }))
    }

    /// Whether the session stands in the thread's line, where other processes may be waiting behind it.
    pub fn stands_for_process(&self) -> bool {
        self.waiting == Waiting::InBothLines
    }

    /// Gives up the session's place in line, if it has one.
    #[inline]
    pub fn stop_waiting(&mut self) {
        if self.waiting == Waiting::No {
            return;
        }
        if self.waiting == Waiting::InBothLines {
            self.thread.line.leave(self.ticket);
        }
        self.process.line.leave(self.ticket);
        self.waiting = Waiting::No;
    }

    /// Notes that the session no longer waits for one of its buffers: the buffer is back, or is stranded.
    #[inline]
    pub fn note_released(&mut self) {
        self.held -= 1;
    }
}

impl Drop for BounceShare {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}
