//! What a device's bookkeeping shares with the code that carries requests out.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::throttle::{Cost, Throttle};
use crate::{Completion, Error, Options, Request};

/// Beyond this, the oldest requests that nobody reclaims are dropped.
const UNRECLAIMED_MAX: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Queued,
    Started,
    /// Started, and already reported as cancelled or timed out.
    Abandoned,
}

struct Slot {
    request: Request,
    state: State,
    cost: Cost,
    deadline: Option<Instant>,
}

/// Every request from its submission to its completion, by the number of its slot.
pub struct Requests {
    slots: Vec<Option<Slot>>,
    free: Vec<usize>,
    queued: VecDeque<usize>,
    earliest_deadline: Option<Instant>,
    pub throttle: Throttle,
    pub completed: VecDeque<Completion>,
    pub reclaimed: VecDeque<Request>,
}

impl Requests {
    pub fn new(options: &Options) -> Self {
        let (slots, free, queued, completed, reclaimed) = Default::default();
        Self {
            slots,
            free,
            queued,
            earliest_deadline: None,
            throttle: Throttle::new(options),
            completed,
            reclaimed,
        }
    }

    /// Its cost has been taken from the throttle.
    #[inline]
    pub fn add(&mut self, request: Request, cost: Cost, deadline: Option<Instant>) {
        if deadline.is_some() {
            self.earliest_deadline = self.earliest_deadline.into_iter().chain(deadline).min();
        }
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[index] = Some(Slot {
            request,
            state: State::Queued,
            cost,
            deadline,
        });
        self.queued.push_back(index);
    }

    #[inline]
    pub fn next_queued(&self) -> Option<(usize, &Request)> {
        self.queued.front().map(|&index| (index, self.get(index)))
    }

    #[inline]
    pub fn get(&self, index: usize) -> &Request {
        &self.slots[index].as_ref().expect("the slot is in use").request
    }

    /// Takes the request that `next_queued` gave off the queue.
    #[inline]
    pub fn start_next(&mut self) {
        let index = self.queued.pop_front().expect("one is queued");
        self.slots[index].as_mut().expect("the slot is in use").state = State::Started;
    }

    pub fn fail_next(&mut self, error: Error) {
        let index = self.queued.pop_front().expect("one is queued");
        self.finish(index, Err(error));
    }

    pub fn fail_queued(&mut self, error: impl Fn() -> Error) {
        (0..self.queued.len()).for_each(|_| self.fail_next(error()));
    }

    /// The size of the request in this slot, if the device has one there.
    #[inline]
    pub fn started_bytes(&self, index: usize) -> Option<u64> {
        self.slots
            .get(index)?
            .as_ref()
            .filter(|slot| slot.state != State::Queued)
            .map(|slot| slot.cost.bytes)
    }

    /// The device is done with the request.
    #[inline(always)]
    pub fn finish(&mut self, index: usize, result: Result<(), Error>) {
        let Slot {
            request, state, cost, ..
        } = self.slots[index].take().expect("the slot is in use");
        self.free.push(index);
        self.throttle.give_back(cost);
        if state != State::Abandoned {
            return self.completed.push_back(Completion {
                tag: request.tag,
                result,
                request: Some(request),
            });
        } else if self.reclaimed.len() == UNRECLAIMED_MAX {
            self.reclaimed.pop_front();
        }
        self.reclaimed.push_back(request);
    }

    /// The device will not run a request that it was given, so it goes first next time.
    pub fn requeue(&mut self, index: usize) {
        match &mut self.slots[index] {
            Some(Slot {
                state: state @ State::Started,
                ..
            }) => {
                *state = State::Queued;
                self.queued.push_front(index);
            }
            Some(Slot {
                state: State::Abandoned,
                ..
            }) => self.finish(index, Ok(())),
            _ => {}
        }
    }

    pub fn requeue_all(&mut self) {
        (0..self.slots.len()).for_each(|index| self.requeue(index));
    }

    /// Completes requests now, whatever the device does about them, and returns how many.
    fn give_up(&mut self, is_meant: impl Fn(&Slot) -> bool, error: fn() -> Error) -> usize {
        let before = self.completed.len();
        for index in 0..self.slots.len() {
            match self.slots[index].as_mut().filter(|slot| is_meant(slot)) {
                Some(Slot {
                    state: State::Queued, ..
                }) => self.finish(index, Err(error())),
                Some(Slot {
                    state: state @ State::Started,
                    request,
                    deadline,
                    ..
                }) => {
                    (*state, *deadline) = (State::Abandoned, None);
                    self.completed.push_back(Completion {
                        tag: request.tag,
                        result: Err(error()),
                        request: None,
                    });
                }
                _ => {}
            }
        }
        self.queued.retain(|&index| self.slots[index].is_some());
        self.completed.len() - before
    }

    pub fn cancel(&mut self, is_meant: impl Fn(u64) -> bool) -> usize {
        self.give_up(|slot| is_meant(slot.request.tag), || Error::Cancelled)
    }

    #[inline]
    pub fn expire(&mut self, now: Instant) {
        if self.earliest_deadline.is_some_and(|deadline| deadline <= now) {
            self.give_up(
                |slot| slot.deadline.is_some_and(|deadline| deadline <= now),
                || Error::TimedOut,
            );
            self.earliest_deadline = self.slots.iter().flatten().filter_map(|slot| slot.deadline).min();
        }
    }

    pub fn earliest_deadline(&self) -> Option<Instant> {
        self.earliest_deadline
    }

    /// Whether a completion is there or will come.
    pub fn is_expecting(&self) -> bool {
        !self.completed.is_empty() || self.slots.iter().flatten().any(|slot| slot.state != State::Abandoned)
    }

    /// For memory that the kernel may still write to.
    pub fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.slots));
    }
}

pub trait Backend: Send {
    /// Starts queued requests. It never blocks.
    fn start(&mut self, requests: &mut Requests);

    /// Finishes the requests that are done, and does its own housekeeping. It never blocks.
    fn reap(&mut self, requests: &mut Requests, now: Instant);

    /// Returns when there may be something to do, or when `wake` is readable.
    fn sleep(&mut self, requests: &Requests, wake: Option<BorrowedFd<'_>>, limit: Duration);

    /// Whether a server opens this device's memory by name.
    fn needs_named_memory(&self) -> bool {
        false
    }

    fn close(&mut self, _: &mut Requests) {}
}

pub fn wait_readable(files: [Option<BorrowedFd<'_>>; 2], limit: Duration) {
    let mut files: Vec<_> = files
        .into_iter()
        .flatten()
        .map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN))
        .collect();
    // A signal only ends the wait early.
    let _ = rustix::event::poll(&mut files, Timespec::try_from(limit).ok().as_ref());
}

/// A device for an application's own tests.
pub struct Dummy {
    pub fails: bool,
}

impl Backend for Dummy {
    fn start(&mut self, requests: &mut Requests) {
        if self.fails {
            requests.fail_queued(|| Error::DeviceFault);
        }
    }

    fn reap(&mut self, _: &mut Requests, _: Instant) {}

    fn sleep(&mut self, _: &Requests, wake: Option<BorrowedFd<'_>>, limit: Duration) {
        wait_readable([wake, None], limit);
    }
}
