//! A session's rings, of either kind, as the data path uses them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gusli_wire::{Completion, Corrupt, Rings, ServerEnd, Submission};

use crate::buffers::ClientMemory;

/// Long enough for a client that was descheduled while it held a lock.
const LOCK_HELD_MAX: Duration = Duration::from_secs(5);
/// A doorbell is asked for before the executor would sleep, and late enough that a busy client never rings one.
const IDLE_BEFORE_DOORBELLS: Duration = Duration::from_millis(1);
/// A stock client makes a system call whenever it finds the submission ring empty. So while it is behind with its
/// completions, and will submit more, the ring is left to fill for this long.
const GATHER_TIME: Duration = Duration::from_micros(10);

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Broken {
    #[error(transparent)]
    Corrupt(#[from] Corrupt),
    #[error("the client has held a ring's lock for {LOCK_HELD_MAX:?}")]
    LockHeld,
    #[error("the client shrank its shared memory, or another process maps it too")]
    Poisoned,
}

#[derive(Default)]
struct StockTimes {
    submissions_locked_since: Option<Instant>,
    completions_locked_since: Option<Instant>,
    gathers_until: Option<Instant>,
}

enum Kind {
    Stock(StockTimes),
    /// With the time of the last submission, until a doorbell has been asked for.
    LockFree(ServerEnd, Option<Instant>),
}

pub struct SessionRings {
    memory: ClientMemory,
    kind: Kind,
}

/// Notes whether a lock was had, and fails once it has been out of reach for too long.
fn watch_lock(since: &mut Option<Instant>, had: bool, now: Instant) -> Result<(), Broken> {
    *since = if had { None } else { since.or(Some(now)) };
    if since.is_some_and(|since| now - since > LOCK_HELD_MAX) {
        Err(Broken::LockHeld)
    } else {
        Ok(())
    }
}

impl SessionRings {
    pub fn new(memory: ClientMemory, is_extended: bool) -> Result<Self, Corrupt> {
        let kind = match is_extended {
            true => Kind::LockFree(ServerEnd::new(memory.memory())?, Some(Instant::now())),
            false => Rings::new(memory.memory())
                .check()
                .map(|()| Kind::Stock(StockTimes::default()))?,
        };
        Ok(Self { memory, kind })
    }

    /// Appends at most `room` submissions.
    #[inline]
    pub fn take(&mut self, taken: &mut VecDeque<Submission>, room: usize, now: Instant) -> Result<(), Broken> {
        let memory = self.memory.memory();
        match &mut self.kind {
            Kind::LockFree(end, last_work) => {
                let is_due = last_work.take_if(|last| now - *last > IDLE_BEFORE_DOORBELLS).is_some();
                if is_due {
                    end.prepare_to_sleep(memory);
                }
                if end.pop_all(memory, room, |submission| taken.push_back(submission))? > 0 {
                    *last_work = Some(now);
                }
            }
            Kind::Stock(times) if times.gathers_until.is_some_and(|end| now < end) => {}
            Kind::Stock(times) => {
                times.gathers_until = None;
                let rings = Rings::new(memory);
                let is_wanted = room > 0 && rings.has_submissions();
                let ring = if is_wanted { rings.try_submissions()? } else { None };
                watch_lock(&mut times.submissions_locked_since, ring.is_some() || !is_wanted, now)?;
                ring.into_iter()
                    .for_each(|mut ring| taken.extend(std::iter::from_fn(|| ring.pop()).take(room)));
            }
        }
        if self.memory.is_poisoned() {
            Err(Broken::Poisoned)
        } else {
            Ok(())
        }
    }

    /// Takes from the front of `completed`, and returns whether the client needs a doorbell.
    #[inline]
    pub fn post(&mut self, completed: &mut VecDeque<Completion>, now: Instant) -> Result<bool, Broken> {
        let memory = self.memory.memory();
        match &mut self.kind {
            Kind::LockFree(end, _) => {
                completed.drain(..).for_each(|completion| end.push(memory, &completion));
                Ok(end.publish(memory))
            }
            Kind::Stock(times) => {
                let ring = Rings::new(memory).try_completions()?;
                watch_lock(&mut times.completions_locked_since, ring.is_some(), now)?;
                let Some(mut ring) = ring else { return Ok(false) };
                let was_empty = ring.is_empty();
                if !was_empty {
                    times.gathers_until.get_or_insert(now + GATHER_TIME);
                }
                completed
                    .drain(..ring.room().min(completed.len()))
                    .for_each(|completion| ring.push(&completion));
                Ok(was_empty)
            }
        }
    }
}
