//! A session's rings, of either kind, as the data path uses them.
//!
//! Invariants:
//! - Nothing here waits for the client. A lock that the client holds is tried again on the next poll.
//! - A submission is a private copy from the moment that it is taken.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gusli_wire::{
    Completion, Corrupt, LOCK_FREE_RING_BYTES, STOCK_RING_BYTES, ServerEnd, SharedMemory, StockRings, Submission,
};

use super::standing::{Broken, LOCK_HELD_MAX};
use crate::shm::ClientMemory;

/// A doorbell is asked for before the executor would sleep, and late enough that a busy client never rings one.
const IDLE_BEFORE_DOORBELLS: Duration = Duration::from_millis(1);
/// A stock client makes a system call whenever it finds the submission ring empty. So while it is behind with its
/// completions, and will submit more, the ring is left to fill for this long.
const GATHER_TIME: Duration = Duration::from_micros(10);

/// The protocol that a session speaks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// Gusli as NVIDIA's library speaks it.
    Stock,
    /// Kantele's extension, with passed files and lock-free rings.
    Extended,
}

impl Dialect {
    /// The size of the memory that holds a session's rings.
    pub fn ring_bytes(self) -> u64 {
        match self {
            Self::Stock => STOCK_RING_BYTES as u64,
            Self::Extended => LOCK_FREE_RING_BYTES as u64,
        }
    }
}

/// Watches for a client that keeps a lock which the server needs.
#[derive(Default)]
struct LockWatch {
    held_since: Option<Instant>,
}

impl LockWatch {
    #[inline]
    fn reset(&mut self) {
        self.held_since = None;
    }

    /// Notes that the lock could not be had, and fails once that has gone on for too long.
    fn note_held(&mut self, now: Instant) -> Result<(), Broken> {
        let since = *self.held_since.get_or_insert(now);
        if now - since > LOCK_HELD_MAX {
            return Err(Broken::LockHeld);
        }
        Ok(())
    }
}

/// The server's private state for stock rings.
#[derive(Default)]
struct StockState {
    submission_lock: LockWatch,
    completion_lock: LockWatch,
    /// The submission ring is left alone until then. See [`GATHER_TIME`].
    gathers_until: Option<Instant>,
}

impl StockState {
    #[inline]
    fn take(
        &mut self,
        shm: &SharedMemory,
        taken: &mut VecDeque<Submission>,
        room: usize,
        now: Instant,
    ) -> Result<(), Broken> {
        if self.gathers_until.is_some_and(|end| now < end) {
            return Ok(());
        }
        self.gathers_until = None;
        let rings = StockRings::new(shm);
        if room == 0 || !rings.has_submissions() {
            self.submission_lock.reset();
            return Ok(());
        }
        let Some(mut ring) = rings.try_lock_submissions()? else {
            return self.submission_lock.note_held(now);
        };
        self.submission_lock.reset();
        taken.extend(std::iter::from_fn(|| ring.pop()).take(room));
        Ok(())
    }

    #[inline]
    fn post(&mut self, shm: &SharedMemory, completed: &mut VecDeque<Completion>, now: Instant) -> Result<bool, Broken> {
        let Some(mut ring) = StockRings::new(shm).try_lock_completions()? else {
            self.completion_lock.note_held(now)?;
            return Ok(false);
        };
        self.completion_lock.reset();
        // The client takes completions until the ring is empty, and then sleeps.
        let needs_doorbell = ring.is_empty();
        if !needs_doorbell {
            self.gathers_until.get_or_insert(now + GATHER_TIME);
        }
        let count = ring.room().min(completed.len());
        for completion in completed.drain(..count) {
            ring.push(&completion);
        }
        Ok(needs_doorbell)
    }
}

/// The server's private state for lock-free rings.
struct LockFreeState {
    end: ServerEnd,
    /// The time of the last submission, until a doorbell has been asked for.
    last_submission: Option<Instant>,
}

impl LockFreeState {
    #[inline]
    fn take(
        &mut self,
        shm: &SharedMemory,
        taken: &mut VecDeque<Submission>,
        room: usize,
        now: Instant,
    ) -> Result<(), Broken> {
        if self
            .last_submission
            .is_some_and(|last| now - last > IDLE_BEFORE_DOORBELLS)
        {
            self.last_submission = None;
            // Whatever has come meanwhile is popped just below.
            self.end.prepare_to_sleep(shm);
        }
        let count = self.end.pop_all(shm, room, |submission| taken.push_back(submission))?;
        if count > 0 {
            self.last_submission = Some(now);
        }
        Ok(())
    }

    #[inline]
    fn post(&mut self, shm: &SharedMemory, completed: &mut VecDeque<Completion>) -> bool {
        for completion in completed.drain(..) {
            self.end.push(shm, &completion);
        }
        self.end.publish(shm)
    }
}

enum RingState {
    Stock(StockState),
    LockFree(LockFreeState),
}

pub struct SessionRings {
    memory: ClientMemory,
    state: RingState,
}

impl SessionRings {
    /// Checks that memory of the dialect's [`Dialect::ring_bytes`] holds rings.
    pub fn new(memory: ClientMemory, dialect: Dialect) -> Result<Self, Corrupt> {
        let shm = memory.shm();
        assert_eq!(shm.bytes() as u64, dialect.ring_bytes());
        let state = match dialect {
            Dialect::Stock => {
                StockRings::new(shm).check()?;
                RingState::Stock(StockState::default())
            }
            Dialect::Extended => RingState::LockFree(LockFreeState {
                end: ServerEnd::new(shm)?,
                last_submission: Some(Instant::now()),
            }),
        };
        Ok(Self { memory, state })
    }

    /// Appends at most `room` submissions to `taken`.
    #[inline]
    pub fn take(&mut self, taken: &mut VecDeque<Submission>, room: usize, now: Instant) -> Result<(), Broken> {
        let shm = self.memory.shm();
        match &mut self.state {
            RingState::Stock(state) => state.take(shm, taken, room, now)?,
            RingState::LockFree(state) => state.take(shm, taken, room, now)?,
        }
        if self.memory.is_poisoned() {
            return Err(Broken::Poisoned);
        }
        Ok(())
    }

    /// Moves what fits from the front of `completed` to the ring, and returns whether the client needs a doorbell.
    #[inline]
    pub fn post(&mut self, completed: &mut VecDeque<Completion>, now: Instant) -> Result<bool, Broken> {
        let shm = self.memory.shm();
        match &mut self.state {
            RingState::Stock(state) => state.post(shm, completed, now),
            RingState::LockFree(state) => Ok(state.post(shm, completed)),
        }
    }
}
