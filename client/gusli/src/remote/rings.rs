//! The client's end of a session's rings, of either kind.

use std::sync::Arc;

use gusli_wire::{ClientEnd, Completion, Corrupt, LOCK_FREE_RING_BYTES, STOCK_RING_BYTES, StockRings, Submission};

use crate::Error;
use crate::buffer::Region;

enum Kind {
    /// With what has not got past the lock yet.
    Stock(Vec<Submission>),
    LockFree(ClientEnd),
}

pub struct ClientRings {
    pub region: Arc<Region>,
    kind: Kind,
}

impl ClientRings {
    pub fn new(is_extended: bool) -> Result<Self, Error> {
        let region = Region::new(STOCK_RING_BYTES.max(LOCK_FREE_RING_BYTES), !is_extended)?;
        if is_extended {
            return Ok(Self {
                kind: Kind::LockFree(ClientEnd::new(&region.memory)),
                region,
            });
        }
        StockRings::new(&region.memory).initialise();
        Ok(Self {
            kind: Kind::Stock(Vec::new()),
            region,
        })
    }

    #[inline]
    pub fn push(&mut self, submission: Submission) {
        match &mut self.kind {
            Kind::LockFree(end) => end.push(&self.region.memory, &submission),
            Kind::Stock(waiting) => waiting.push(submission),
        }
    }

    /// Returns whether the server needs a doorbell.
    #[inline]
    pub fn publish(&mut self) -> Result<bool, Corrupt> {
        match &mut self.kind {
            Kind::LockFree(end) => Ok(end.publish(&self.region.memory)),
            Kind::Stock(waiting) if waiting.is_empty() => Ok(false),
            Kind::Stock(waiting) => {
                let Some(mut ring) = StockRings::new(&self.region.memory).try_lock_submissions()? else {
                    return Ok(false);
                };
                let was_empty = ring.is_empty();
                waiting
                    .drain(..ring.room().min(waiting.len()))
                    .for_each(|submission| ring.push(&submission));
                Ok(was_empty)
            }
        }
    }

    #[inline]
    pub fn pop_all(&mut self, take: impl FnMut(Completion)) -> Result<(), Corrupt> {
        let memory = &self.region.memory;
        match &mut self.kind {
            Kind::LockFree(end) => drop(end.pop_all(memory, take)?),
            Kind::Stock(_) if !StockRings::new(memory).has_completions() => {}
            Kind::Stock(_) => {
                if let Some(mut ring) = StockRings::new(memory).try_lock_completions()? {
                    std::iter::from_fn(|| ring.pop()).for_each(take);
                }
            }
        }
        Ok(())
    }

    /// Returns false if there is work that no doorbell will announce.
    pub fn prepare_to_sleep(&mut self) -> bool {
        match &mut self.kind {
            Kind::LockFree(end) => end.prepare_to_sleep(&self.region.memory),
            Kind::Stock(waiting) => waiting.is_empty() && !StockRings::new(&self.region.memory).has_completions(),
        }
    }
}
