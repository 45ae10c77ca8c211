//! One session's rings. Each poll takes a batch of submissions, feeds the device, and posts a batch of completions.
//! Once its queues have grown to the session's depth it allocates nothing, and its only system call is a doorbell.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gusli_wire::{Completion, Corrupt, Failure, IN_FLIGHT_MAX, Opcode, Rings, Submission};
use kantele_runtime::{BufferPool, Channel, Device, Durability};

use crate::buffers::Buffers;
use crate::export::{Counts, Export};
use crate::fault_guard::Guarded;
use crate::request::{Limits, Plan};
use crate::transfer::{BOUNCE_BUFFER_BYTES, Data, Finished, Transfer, bounce_pool};

const TRANSFERS_IN_FLIGHT_MAX: usize = 512;
const DIRECT_BYTES_MAX: usize = 1 << 20;
/// A session's share of one turn. A device in memory copies while it is being submitted to.
const TRANSFERS_PER_POLL: usize = 64;
const BYTES_PER_POLL: usize = 1 << 20;
/// Long enough for a client that was descheduled while it held a lock.
const LOCK_HELD_MAX: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Broken {
    #[error(transparent)]
    Corrupt(#[from] Corrupt),
    #[error("the client has held a ring's lock for {LOCK_HELD_MAX:?}")]
    LockHeld,
    #[error("the client shrank its shared memory, or another process maps it too")]
    Poisoned,
}

struct Request {
    token: u64,
    result: Result<u64, Failure>,
    is_write: bool,
    /// Its transfers in flight, and one more while it has spans left in the plan.
    unfinished: u32,
}

#[derive(Default)]
pub struct Progress {
    pub worked: bool,
    /// The completion ring was empty, so the client may be asleep.
    pub ring_doorbell: bool,
}

pub struct DataPath<D: Device> {
    export: Arc<Export<D>>,
    channel: D::Channel,
    limits: Limits,
    pub ring: Option<Arc<Guarded>>,
    pub buffers: Buffers,
    /// Set when the session ends: nothing more is taken from the ring.
    pub draining: bool,
    pub broken: Option<Broken>,

    /// Requests between the two rings, in any of the queues below.
    outstanding: usize,
    taken: VecDeque<Submission>,
    plan: Plan,
    planned_request: usize,
    requests: Vec<Request>,
    free_requests: Vec<usize>,
    #[expect(clippy::vec_box, reason = "the boxes are what the device is given, and are reused")]
    spare_transfers: Vec<Box<Transfer>>,
    transfers_in_flight: usize,
    finished: Finished,
    bounce: Option<BufferPool>,
    /// Writes that wait for the next flush, and those that the flush in flight covers.
    unflushed: Vec<Completion>,
    flushing: Vec<Completion>,
    completed: VecDeque<Completion>,

    locked_since: [Option<Instant>; 2],
    counts: Counts,
}

impl<D: Device> DataPath<D> {
    pub fn new(export: Arc<Export<D>>, channel: D::Channel) -> Self {
        let info = export.device.info();
        let limits = Limits {
            block_bytes: info.block_bytes.into(),
            device_bytes: info.bytes(),
            read_only: export.config.read_only,
        };
        Self {
            export,
            channel,
            limits,
            ring: None,
            buffers: Buffers::default(),
            draining: false,
            broken: None,
            outstanding: 0,
            taken: VecDeque::new(),
            plan: Plan::default(),
            planned_request: 0,
            requests: Vec::new(),
            free_requests: Vec::new(),
            spare_transfers: Vec::new(),
            transfers_in_flight: 0,
            finished: Finished::default(),
            bounce: None,
            unflushed: Vec::new(),
            flushing: Vec::new(),
            completed: VecDeque::new(),
            locked_since: [None; 2],
            counts: Counts::default(),
        }
    }

    /// Whether the device is done with this session.
    pub fn is_idle(&self) -> bool {
        self.outstanding == self.completed.len()
    }

    pub fn poll(&mut self, now: Instant) -> Progress {
        let before = self.outstanding;
        if self.broken.is_none() && !self.draining {
            self.broken = self.take_submissions(now).err();
        }
        if self.outstanding == 0 {
            return Progress::default();
        }
        let mut progress = Progress { worked: self.outstanding > before, ring_doorbell: false };
        progress.worked |= self.reap();
        progress.worked |= self.issue();
        progress.worked |= self.reap();
        self.flush();
        if self.broken.is_none_or(|broken| matches!(broken, Broken::Poisoned)) && !self.completed.is_empty() {
            self.broken = self.broken.or(self.post_completions(now, &mut progress).err());
        }
        self.export.counts.add(std::mem::take(&mut self.counts));
        progress
    }

    /// Notes whether a lock was had, and fails once it has been out of reach for too long.
    fn watch_lock(since: &mut Option<Instant>, had: bool, now: Instant) -> Result<(), Broken> {
        *since = if had { None } else { since.or(Some(now)) };
        if since.is_some_and(|since| now - since > LOCK_HELD_MAX) { Err(Broken::LockHeld) } else { Ok(()) }
    }

    fn take_submissions(&mut self, now: Instant) -> Result<(), Broken> {
        let Some(memory) = &self.ring else { return Ok(()) };
        let (rings, room) = (Rings::new(memory.memory()), usize::from(IN_FLIGHT_MAX) - self.outstanding);
        let has_work = rings.has_submissions();
        if memory.is_poisoned() {
            return Err(Broken::Poisoned);
        } else if !has_work || room == 0 {
            self.locked_since[0] = None;
            return Ok(());
        }
        let ring = rings.try_submissions()?;
        Self::watch_lock(&mut self.locked_since[0], ring.is_some(), now)?;
        if let Some(mut ring) = ring {
            let before = self.taken.len();
            self.taken.extend(std::iter::from_fn(|| ring.pop()).take(room));
            self.outstanding += self.taken.len() - before;
        }
        Ok(())
    }

    /// Returns false when no submission is left.
    #[inline]
    fn plan_next(&mut self) -> bool {
        let Some(submission) = self.taken.pop_front() else { return false };
        let result = if self.draining || self.broken.is_some() {
            Err(Failure::Cancelled)
        } else {
            self.plan.load(&submission, &self.buffers, self.limits)
        };
        let request =
            Request { token: submission.token, result, is_write: submission.opcode == Opcode::Write, unfinished: 1 };
        if self.plan.spans.is_empty() {
            self.complete(Completion { token: request.token, result });
        } else if let Some(free) = self.free_requests.pop() {
            (self.requests[free], self.planned_request) = (request, free);
        } else {
            self.planned_request = self.requests.len();
            self.requests.push(request);
        }
        true
    }

    fn issue(&mut self) -> bool {
        let (mut steps, mut bytes) = (0, 0);
        while steps < TRANSFERS_PER_POLL && bytes < BYTES_PER_POLL && self.transfers_in_flight < TRANSFERS_IN_FLIGHT_MAX
        {
            if self.plan.spans.is_empty() {
                if !self.plan_next() {
                    break;
                }
                // A scatter list takes time to check, even one that is refused.
                bytes += self.plan.checked_ranges() * 64;
            }
            if !self.plan.spans.is_empty() {
                match self.next_piece() {
                    Ok(Some(data)) => {
                        bytes += data.span.bytes;
                        self.requests[self.planned_request].unfinished += 1;
                        self.submit(Some(data));
                    }
                    Ok(None) => break,
                    Err(failure) => {
                        self.requests[self.planned_request].result = Err(failure);
                        self.plan.spans.clear();
                    }
                }
                if self.plan.spans.is_empty() {
                    self.finish_step(self.planned_request);
                }
            }
            steps += 1;
        }
        steps > 0
    }

    /// `None` while every bounce buffer is in use.
    #[inline]
    fn next_piece(&mut self) -> Result<Option<Data>, Failure> {
        let (request, info) = (self.planned_request, self.export.device.info());
        let Request { result, is_write, .. } = self.requests[request];
        result?;
        if self.draining {
            return Err(Failure::Cancelled);
        }
        let next = self.plan.spans.last_mut().expect("the plan is not empty");
        // Mappings start on a page, so the offset tells how the address is aligned.
        let is_direct = info.takes_any_memory && next.offset & (info.memory_alignment - 1) == 0;
        let (mut bounce, mut bytes_max) = (None, DIRECT_BYTES_MAX);
        if !is_direct {
            if self.bounce.is_none() {
                let pool = bounce_pool::<D>().inspect_err(|error| log::error!("{error}"));
                self.bounce = Some(pool.map_err(|_| Failure::Internal)?);
            }
            let Some(buffer) = self.bounce.as_ref().and_then(BufferPool::try_acquire) else { return Ok(None) };
            (bounce, bytes_max) = (Some(buffer), BOUNCE_BUFFER_BYTES);
        }
        let span = if next.bytes > bytes_max {
            next.split_front(bytes_max)
        } else {
            self.plan.spans.pop().expect("it has a last")
        };
        if let Some(buffer) = bounce.as_mut().filter(|_| is_write) {
            span.memory.memory().read(span.offset, &mut buffer[..span.bytes]);
        }
        if span.memory.is_poisoned() {
            self.broken.get_or_insert(Broken::Poisoned);
            return Err(Failure::Permanent);
        }
        *if is_direct { &mut self.counts.direct_bytes } else { &mut self.counts.bounced_bytes } += span.bytes as u64;
        Ok(Some(Data { span, bounce, is_write, request }))
    }

    #[inline]
    fn submit(&mut self, data: Option<Data>) {
        let mut transfer = self.spare_transfers.pop().unwrap_or_default();
        (transfer.data, transfer.finished) = (data, Some(self.finished.clone()));
        self.transfers_in_flight += 1;
        self.channel.submit(transfer);
    }

    fn reap(&mut self) -> bool {
        let first = self.spare_transfers.len();
        self.spare_transfers.append(&mut self.finished.borrow_mut());
        self.transfers_in_flight -= self.spare_transfers.len() - first;
        for index in first..self.spare_transfers.len() {
            let transfer = &mut self.spare_transfers[index];
            let mut result = transfer.result.map_err(|_| Failure::DeviceFault);
            let Some(Data { span, bounce, is_write, request }) = transfer.data.take() else {
                while let Some(write) = self.flushing.pop() {
                    self.complete(Completion { result: result.and(write.result), ..write });
                }
                continue;
            };
            if let Some(buffer) = bounce.filter(|_| !is_write && result.is_ok()) {
                span.memory.memory().write(span.offset, &buffer[..span.bytes]);
            }
            if span.memory.is_poisoned() {
                self.broken.get_or_insert(Broken::Poisoned);
                result = Err(Failure::Permanent);
            }
            self.requests[request].result = result.and(self.requests[request].result);
            self.finish_step(request);
        }
        self.spare_transfers.len() > first
    }

    #[inline]
    fn finish_step(&mut self, index: usize) {
        let request = &mut self.requests[index];
        request.unfinished -= 1;
        if request.unfinished > 0 {
            return;
        }
        self.free_requests.push(index);
        let completion = Completion { token: request.token, result: request.result };
        *if request.is_write { &mut self.counts.writes } else { &mut self.counts.reads } += 1;
        if request.is_write && request.result.is_ok() && self.export.device.info().durability != Durability::Volatile {
            self.unflushed.push(completion);
        } else {
            self.complete(completion);
        }
    }

    /// Gusli has no flush of its own, so a write is durable before it completes. Those that wait share the next flush.
    fn flush(&mut self) {
        if self.flushing.is_empty() && !self.unflushed.is_empty() {
            std::mem::swap(&mut self.flushing, &mut self.unflushed);
            self.submit(None);
        }
    }

    #[inline]
    fn complete(&mut self, completion: Completion) {
        self.counts.errors += u64::from(completion.result.is_err());
        self.completed.push_back(completion);
    }

    fn post_completions(&mut self, now: Instant, progress: &mut Progress) -> Result<(), Broken> {
        let memory = self.ring.as_ref().expect("requests came from a ring");
        let ring = Rings::new(memory.memory()).try_completions()?;
        Self::watch_lock(&mut self.locked_since[1], ring.is_some(), now)?;
        if let Some(mut ring) = ring {
            let count = ring.room().min(self.completed.len());
            progress.ring_doorbell = ring.is_empty();
            progress.worked |= count > 0;
            self.completed.drain(..count).for_each(|completion| ring.push(&completion));
            self.outstanding -= count;
        }
        Ok(())
    }
}
