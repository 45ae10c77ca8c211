//! Every request of a device, from its submission until the caller has it back.
//!
//! Invariants:
//! - A request has a slot, and is counted by the throttle, until the device is done with it.
//! - The queue names exactly the slots that are [`Stage::Queued`].
//! - Each request gets one completion. A request that the device still has stays in its slot, with its buffers.
//! - `earliest_deadline` is no later than the deadline of any slot.

use std::collections::VecDeque;
use std::time::Instant;

use slab::Slab;

use crate::error::Error;
use crate::options::Options;
use crate::request::{Completion, Request};
use crate::throttle::{Cost, Throttle};

/// Beyond this many, the oldest requests that nobody reclaims are dropped.
const UNRECLAIMED_MAX: usize = 4096;

/// The number of a request's slot. It passes to another request once the device is done with this one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SlotId(pub usize);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The request waits for the backend to start it.
    Queued,
    /// The device has the request.
    Started,
    /// The device has the request, which has already been reported as cancelled or timed out.
    Abandoned,
}

struct Slot {
    request: Request,
    stage: Stage,
    cost: Cost,
    deadline: Option<Instant>,
}

pub struct RequestTable {
    slots: Slab<Slot>,
    queued: VecDeque<SlotId>,
    earliest_deadline: Option<Instant>,
    pub throttle: Throttle,
    /// The completions that the caller has not taken yet.
    pub completed: VecDeque<Completion>,
    /// Abandoned requests that the device is done with, and that the caller has not taken yet.
    pub reclaimed: VecDeque<Request>,
}

impl RequestTable {
    pub fn new(options: &Options) -> Self {
        Self {
            slots: Slab::new(),
            queued: VecDeque::new(),
            earliest_deadline: None,
            throttle: Throttle::new(options),
            completed: VecDeque::new(),
            reclaimed: VecDeque::new(),
        }
    }

    /// Queues a request whose cost has been taken from the throttle.
    #[inline]
    pub fn add(&mut self, request: Request, cost: Cost, deadline: Option<Instant>) {
        if let Some(deadline) = deadline
            && self.earliest_deadline.is_none_or(|earliest| deadline < earliest)
        {
            self.earliest_deadline = Some(deadline);
        }
        let index = self.slots.insert(Slot {
            request,
            stage: Stage::Queued,
            cost,
            deadline,
        });
        self.queued.push_back(SlotId(index));
    }

    /// The request that is to start next. The backend then calls [`Self::start_next`] or [`Self::fail_next`], or waits.
    #[inline]
    pub fn next_queued(&self) -> Option<(SlotId, &Request)> {
        let &id = self.queued.front()?;
        Some((id, &self.slots[id.0].request))
    }

    /// Notes that the device has the request that was next.
    #[inline]
    pub fn start_next(&mut self) {
        let id = self.queued.pop_front().expect("a request is queued");
        let slot = &mut self.slots[id.0];
        debug_assert!(slot.stage == Stage::Queued);
        slot.stage = Stage::Started;
    }

    /// Fails the request that was next, without starting it.
    pub fn fail_next(&mut self, error: Error) {
        let id = self.queued.pop_front().expect("a request is queued");
        self.finish(id, Err(error));
    }

    /// Fails every request that has not started.
    pub fn fail_queued(&mut self, error: fn() -> Error) {
        while !self.queued.is_empty() {
            self.fail_next(error());
        }
    }

    /// The size of the request in this slot, or `None` unless the device has a request there.
    /// The slot may be any number, such as one that a server has sent.
    #[inline]
    pub fn started_bytes(&self, id: SlotId) -> Option<u64> {
        let slot = self.slots.get(id.0)?;
        match slot.stage {
            Stage::Queued => None,
            Stage::Started | Stage::Abandoned => Some(slot.cost.bytes),
        }
    }

    /// Frees the slot of a request that the device is done with, and hands the request back to the caller.
    #[inline(always)]
    pub fn finish(&mut self, id: SlotId, result: Result<(), Error>) {
        let slot = self.slots.remove(id.0);
        self.throttle.give_back(slot.cost);
        if slot.stage != Stage::Abandoned {
            self.completed.push_back(Completion::of(slot.request, result));
            return;
        }
        if self.reclaimed.len() == UNRECLAIMED_MAX {
            self.reclaimed.pop_front();
        }
        self.reclaimed.push_back(slot.request);
    }

    /// Notes that the device will not run a request that it was given. The request goes first next time, unless it
    /// has been abandoned.
    pub fn requeue(&mut self, id: SlotId) {
        let Some(slot) = self.slots.get_mut(id.0) else {
            return;
        };
        match slot.stage {
            Stage::Queued => {}
            Stage::Started => {
                slot.stage = Stage::Queued;
                self.queued.push_front(id);
            }
            Stage::Abandoned => self.finish(id, Ok(())),
        }
    }

    /// Notes that the device will run none of the requests that it has.
    pub fn requeue_all(&mut self) {
        for index in 0..self.slots.capacity() {
            self.requeue(SlotId(index));
        }
        assert_eq!(self.queued.len(), self.slots.len());
    }

    /// Completes requests now, whatever the device does about them, and returns how many.
    fn give_up(&mut self, is_meant: impl Fn(&Slot) -> bool, error: fn() -> Error) -> usize {
        let completed_before = self.completed.len();
        for index in 0..self.slots.capacity() {
            let Some(slot) = self.slots.get_mut(index).filter(|slot| is_meant(slot)) else {
                continue;
            };
            match slot.stage {
                Stage::Queued => self.finish(SlotId(index), Err(error())),
                Stage::Started => {
                    slot.stage = Stage::Abandoned;
                    slot.deadline = None;
                    self.completed.push_back(Completion {
                        tag: slot.request.tag,
                        result: Err(error()),
                        request: None,
                    });
                }
                Stage::Abandoned => {}
            }
        }
        self.queued.retain(|id| self.slots.contains(id.0));
        self.completed.len() - completed_before
    }

    /// Cancels the requests whose tags are meant, and returns how many there were.
    pub fn cancel(&mut self, is_meant: impl Fn(u64) -> bool) -> usize {
        self.give_up(|slot| is_meant(slot.request.tag), || Error::Cancelled)
    }

    /// Times out the requests whose deadlines have passed.
    #[inline]
    pub fn expire(&mut self, now: Instant) {
        let has_passed = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        if has_passed(self.earliest_deadline) {
            self.give_up(|slot| has_passed(slot.deadline), || Error::TimedOut);
            self.earliest_deadline = self.slots.iter().filter_map(|(_, slot)| slot.deadline).min();
        }
    }

    /// When [`Self::expire`] may next have work.
    pub fn earliest_deadline(&self) -> Option<Instant> {
        self.earliest_deadline
    }

    /// Whether a completion is there or will come.
    pub fn is_expecting(&self) -> bool {
        !self.completed.is_empty() || self.slots.iter().any(|(_, slot)| slot.stage != Stage::Abandoned)
    }

    /// Whether a completion or a reclaimed request waits for the caller.
    #[inline]
    pub fn has_news(&self) -> bool {
        !self.completed.is_empty() || !self.reclaimed.is_empty()
    }

    /// Whether any request is queued, or with the device.
    pub fn has_outstanding(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Forgets the outstanding requests without freeing their buffers, to which the kernel may still write.
    pub fn leak(&mut self) {
        self.queued.clear();
        std::mem::forget(std::mem::take(&mut self.slots));
    }
}
