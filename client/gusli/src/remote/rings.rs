//! The client's end of a session's rings, of either kind. Nothing here waits for a lock.

use std::sync::Arc;

use gusli_wire::{ClientEnd, Completion, Corrupt, LOCK_FREE_RING_BYTES, STOCK_RING_BYTES, StockRings, Submission};

use crate::error::Error;
use crate::region::{Backing, Region};

enum RingState {
    Stock {
        /// The submissions that have not got past the ring's lock yet.
        waiting: Vec<Submission>,
    },
    LockFree(ClientEnd),
}

pub struct ClientRings {
    pub region: Arc<Region>,
    state: RingState,
}

impl ClientRings {
    pub fn stock() -> Result<Self, Error> {
        let region = Region::new(STOCK_RING_BYTES, Backing::Named)?;
        StockRings::new(&region.shm).initialise();
        let state = RingState::Stock { waiting: Vec::new() };
        Ok(Self { region, state })
    }

    pub fn lock_free() -> Result<Self, Error> {
        let region = Region::new(LOCK_FREE_RING_BYTES, Backing::Sealed)?;
        let state = RingState::LockFree(ClientEnd::new(&region.shm));
        Ok(Self { region, state })
    }

    /// Adds a submission. The server sees it after a later [`ClientRings::publish`].
    #[inline]
    pub fn push(&mut self, submission: Submission) {
        match &mut self.state {
            RingState::LockFree(end) => end.push(&self.region.shm, &submission),
            RingState::Stock { waiting } => waiting.push(submission),
        }
    }

    /// Shows the server what has been pushed, unless it holds the lock. Returns whether the server needs a doorbell.
    #[inline]
    pub fn publish(&mut self) -> Result<bool, Corrupt> {
        let shm = &self.region.shm;
        match &mut self.state {
            RingState::LockFree(end) => Ok(end.publish(shm)),
            RingState::Stock { waiting } if waiting.is_empty() => Ok(false),
            RingState::Stock { waiting } => {
                let Some(mut ring) = StockRings::new(shm).try_lock_submissions()? else {
                    return Ok(false);
                };
                let needs_doorbell = ring.is_empty();
                let count = ring.room().min(waiting.len());
                for submission in waiting.drain(..count) {
                    ring.push(&submission);
                }
                Ok(needs_doorbell)
            }
        }
    }

    /// Gives `take` each completion that can be had now.
    #[inline]
    pub fn pop_all(&mut self, mut take: impl FnMut(Completion)) -> Result<(), Corrupt> {
        let shm = &self.region.shm;
        match &mut self.state {
            RingState::LockFree(end) => {
                end.pop_all(shm, take)?;
            }
            RingState::Stock { .. } => {
                let rings = StockRings::new(shm);
                if rings.has_completions()
                    && let Some(mut ring) = rings.try_lock_completions()?
                {
                    while let Some(completion) = ring.pop() {
                        take(completion);
                    }
                }
            }
        }
        Ok(())
    }

    /// Makes sure of a doorbell for the next completion. Returns false if there is work that no doorbell will announce.
    pub fn prepare_to_sleep(&mut self) -> bool {
        let shm = &self.region.shm;
        match &mut self.state {
            RingState::LockFree(end) => end.prepare_to_sleep(shm),
            RingState::Stock { waiting } => waiting.is_empty() && !StockRings::new(shm).has_completions(),
        }
    }
}
