//! The requests that have been started: how much of each is unfinished, which wait for a flush, and their completions.
//!
//! Invariants:
//! - A request is in exactly one place: running, waiting for the next flush, covered by the flush in flight, or
//!   completed.
//! - A running request has at least one unfinished step.
//! - Unless the export is write-back, a write completes only after a flush that began after its last step had finished.
//! - At most one flush is in flight.

use std::collections::VecDeque;
use std::time::Instant;

use gusli_wire::{Completion, Failure, Opcode, Submission};
use slab::Slab;

use crate::counts::{Counts, SessionCounts};

/// Names a running request. The key passes to another request once this one's last step has finished.
#[derive(Clone, Copy, Default)]
pub struct RequestKey(u16);

#[derive(Clone, Copy)]
pub struct StartedRequest {
    /// What the client will be told, unless a step fails.
    completion: Completion,
    opcode: Opcode,
    started_ns: u64,
    /// The request's transfers in flight, and one more while it has spans left in the plan.
    unfinished_steps: u32,
}

impl StartedRequest {
    /// Takes in the outcome of a step or of a flush. A request that has failed stays failed.
    #[inline]
    fn note(&mut self, outcome: Result<(), Failure>) {
        if let Err(failure) = outcome {
            self.completion.result = Err(failure);
        }
    }

    #[inline]
    pub fn is_write(&self) -> bool {
        self.opcode == Opcode::Write
    }

    /// Why the request has failed, if it has.
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        self.completion.result.err()
    }
}

pub struct Ledger {
    /// Whether a write waits for a flush. Stock Gusli has no flush, so a write must be durable when it completes.
    writes_through: bool,
    running: Slab<StartedRequest>,
    /// The requests that wait for the next flush, which they will share.
    unflushed: Vec<StartedRequest>,
    /// The requests that the flush in flight covers.
    flushing: Vec<StartedRequest>,
    /// The completions that have not been posted yet.
    pub completed: VecDeque<Completion>,
    counts: Counts,
    published_counts: SessionCounts,
    /// The time of this poll, counted from `began`.
    now_ns: u64,
    began: Instant,
}

impl Ledger {
    pub fn new(writes_through: bool, published_counts: SessionCounts) -> Self {
        Self {
            writes_through,
            running: Slab::new(),
            unflushed: Vec::new(),
            flushing: Vec::new(),
            completed: VecDeque::new(),
            counts: Counts::default(),
            published_counts,
            now_ns: 0,
            began: Instant::now(),
        }
    }

    /// How many requests the ledger has, in all of its places.
    pub fn request_count(&self) -> usize {
        self.running.len() + self.unflushed.len() + self.flushing.len() + self.completed.len()
    }

    /// Sets the time at which the requests of this poll start and complete, so that none of them reads a clock.
    #[inline]
    pub fn set_time(&mut self, now: Instant) {
        self.now_ns = (now - self.began).as_nanos().try_into().unwrap_or(u64::MAX);
    }

    #[inline]
    fn new_request(&self, submission: &Submission, bytes: u64) -> StartedRequest {
        StartedRequest {
            completion: Completion {
                token: submission.token,
                result: Ok(bytes),
            },
            opcode: submission.opcode,
            started_ns: self.now_ns,
            unfinished_steps: 1,
        }
    }

    /// Enters a read, a write or an unmap of `bytes` in all, with one unfinished step.
    #[inline]
    pub fn start(&mut self, submission: &Submission, bytes: u64) -> RequestKey {
        let key = self.running.insert(self.new_request(submission, bytes));
        RequestKey(key.try_into().expect("a session has few requests in flight"))
    }

    /// Enters a client's flush, which shares the next flush with the writes that are waiting.
    pub fn start_flush_request(&mut self, submission: &Submission) {
        self.unflushed.push(self.new_request(submission, 0));
    }

    /// Completes a request that does not reach the device.
    #[inline]
    pub fn complete_at_once(&mut self, submission: &Submission, result: Result<u64, Failure>) {
        let token = submission.token;
        self.complete(Completion { token, result });
    }

    #[inline]
    pub fn request(&self, key: RequestKey) -> &StartedRequest {
        &self.running[key.0.into()]
    }

    /// Notes that one more transfer of a request goes to the device.
    #[inline]
    pub fn add_step(&mut self, key: RequestKey) {
        self.running[key.0.into()].unfinished_steps += 1;
    }

    /// Notes that a step of a request has finished. After the last, the request completes or waits for a flush.
    #[inline(always)]
    pub fn finish_step(&mut self, key: RequestKey, outcome: Result<(), Failure>) {
        let request = &mut self.running[key.0.into()];
        debug_assert!(request.unfinished_steps > 0);
        request.note(outcome);
        request.unfinished_steps -= 1;
        if request.unfinished_steps > 0 {
            return;
        }
        let request = self.running.remove(key.0.into());
        let has_changed_device = request.opcode != Opcode::Read && request.completion.result.is_ok();
        if has_changed_device && self.writes_through {
            self.unflushed.push(request);
        } else {
            self.count_and_complete(request);
        }
    }

    /// Whether requests wait for a flush, and none is in flight.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        self.flushing.is_empty() && !self.unflushed.is_empty()
    }

    /// Notes that a flush goes to the device. It covers the requests that are waiting now, and no later ones.
    pub fn begin_flush(&mut self) {
        debug_assert!(self.needs_flush());
        std::mem::swap(&mut self.flushing, &mut self.unflushed);
    }

    /// Completes the requests that the flush in flight covered.
    pub fn end_flush(&mut self, outcome: Result<(), Failure>) {
        debug_assert!(!self.flushing.is_empty());
        while let Some(mut request) = self.flushing.pop() {
            request.note(outcome);
            self.count_and_complete(request);
        }
    }

    #[inline(always)]
    fn count_and_complete(&mut self, request: StartedRequest) {
        let bytes = request.completion.result.unwrap_or(0);
        let latency_ns = self.now_ns - request.started_ns;
        match request.opcode {
            Opcode::Read => {
                self.counts.reads += 1;
                self.counts.read_bytes += bytes;
                self.counts.read_latencies.record(latency_ns);
            }
            Opcode::Write => {
                self.counts.writes += 1;
                self.counts.written_bytes += bytes;
                self.counts.write_latencies.record(latency_ns);
            }
            _ => {}
        }
        self.complete(request.completion);
    }

    #[inline]
    fn complete(&mut self, completion: Completion) {
        self.counts.errors += u64::from(completion.result.is_err());
        self.completed.push_back(completion);
    }

    #[inline]
    pub fn count_direct(&mut self, bytes: usize) {
        self.counts.direct_bytes += bytes as u64;
    }

    #[inline]
    pub fn count_bounced(&mut self, bytes: usize) {
        self.counts.bounced_bytes += bytes as u64;
    }

    /// Shows the counts to other threads. The lock is the session's own, and is taken once for each batch.
    #[inline]
    pub fn publish_counts(&self) {
        *self.published_counts.lock().unwrap() = self.counts;
    }
}
