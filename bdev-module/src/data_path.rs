//! One session's rings. Each poll takes a batch of submissions, feeds the device, and posts a batch of completions.
//! Once its queues have grown to the session's depth it allocates nothing, and its only system call is a doorbell.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use gusli_wire::{Completion, Failure, IN_FLIGHT_MAX, Opcode, Submission};
use kantele_runtime::{BufferPool, Channel, Device, Durability};

use crate::buffers::Buffers;
use crate::counts::{Counts, SessionCounts};
use crate::export::Export;
use crate::recall::Recalls;
use crate::request::{Limits, Plan};
use crate::rings::{Broken, SessionRings};
use crate::transfer::{BOUNCE_BUFFER_BYTES, Data, Mailbox, Overdue, Transfer, Work, bounce_pool};

const TRANSFERS_IN_FLIGHT_MAX: usize = 512;
const BOUNCE_BUFFERS_PER_SESSION_MAX: usize = 64;
const DIRECT_BYTES_MAX: usize = 1 << 20;
/// A session's share of one turn. A device in memory copies while it is being submitted to.
const TRANSFERS_PER_POLL: usize = 64;
const BYTES_PER_POLL: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Request {
    completion: Completion,
    opcode: Opcode,
    started_ns: u64,
    /// Its transfers in flight, and one more while it has spans left in the plan.
    unfinished: u32,
}

pub struct DataPath<D: Device> {
    export: Arc<Export<D>>,
    channel: D::Channel,
    limits: Limits,
    /// Whether a write waits for a flush.
    writes_through: bool,
    pub rings: Option<SessionRings>,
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
    mailbox: Rc<Mailbox>,
    recalls: Recalls,
    bounce: Option<BufferPool>,
    bounce_buffers: usize,
    /// Writes that wait for the next flush, and those that the flush in flight covers.
    unflushed: Vec<Request>,
    flushing: Vec<Request>,
    completed: VecDeque<Completion>,
    counts: Counts,
    published: SessionCounts,
    /// The time of this poll, counted from `began`.
    now_ns: u64,
    began: Instant,
}

impl<D: Device> DataPath<D> {
    pub fn new(export: Arc<Export<D>>, channel: D::Channel, published: SessionCounts) -> Self {
        let info = export.device.info();
        let limits = Limits {
            block_bytes: info.block_bytes.into(),
            device_bytes: info.bytes(),
            read_only: export.config.read_only,
        };
        Self {
            writes_through: !export.config.write_back && info.durability != Durability::Volatile,
            export,
            channel,
            limits,
            rings: None,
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
            mailbox: Rc::default(),
            recalls: Recalls::default(),
            bounce: None,
            bounce_buffers: 0,
            unflushed: Vec::new(),
            flushing: Vec::new(),
            completed: VecDeque::new(),
            counts: Counts::default(),
            published,
            now_ns: 0,
            began: Instant::now(),
        }
    }

    /// Whether the device is done with this session.
    pub fn is_idle(&self) -> bool {
        self.outstanding == self.completed.len()
    }

    /// Returns whether there was work. `ring_doorbell` wakes a client that may be asleep.
    pub fn poll(&mut self, now: Instant, ring_doorbell: impl Fn()) -> bool {
        let before = self.outstanding;
        if self.broken.is_none() && !self.draining {
            self.broken = self.take_submissions(now).err();
        }
        if self.outstanding == 0 {
            return false;
        }
        self.now_ns = (now - self.began).as_nanos().try_into().unwrap_or(u64::MAX);
        let has_taken = self.outstanding > before;
        let mut has_reaped = self.reap();
        if !self.mailbox.overdue.borrow().is_empty() || !self.recalls.is_empty() {
            has_reaped |= self.fail_overdue();
        }
        if has_reaped {
            // First, so that the client refills the ring while the device is fed, which is when one in memory copies.
            self.report(now, true, &ring_doorbell);
        }
        let has_fed = self.issue() | self.reap();
        self.flush();
        self.report(now, has_fed, &ring_doorbell) || has_taken || has_reaped
    }

    /// Counts are published before the completions that they count.
    #[inline]
    fn report(&mut self, now: Instant, worked: bool, ring_doorbell: &impl Fn()) -> bool {
        if worked {
            *self.published.lock().unwrap() = self.counts;
        }
        let before = self.completed.len();
        if self.broken.is_none_or(|broken| matches!(broken, Broken::Poisoned)) && before > 0 {
            match self
                .rings
                .as_mut()
                .expect("requests came from a ring")
                .post(&mut self.completed, now)
            {
                Ok(true) => ring_doorbell(),
                Ok(false) => {}
                Err(broken) => self.broken = self.broken.or(Some(broken)),
            }
            self.outstanding -= before - self.completed.len();
        }
        worked || self.completed.len() < before
    }

    fn take_submissions(&mut self, now: Instant) -> Result<(), Broken> {
        let Some(rings) = &mut self.rings else { return Ok(()) };
        let before = self.taken.len();
        let result = rings.take(&mut self.taken, usize::from(IN_FLIGHT_MAX) - self.outstanding, now);
        self.outstanding += self.taken.len() - before;
        result
    }

    /// Returns false when no submission is left.
    #[inline]
    fn plan_next(&mut self) -> bool {
        let Some(submission) = self.taken.pop_front() else {
            return false;
        };
        let result = if self.draining || self.broken.is_some() {
            Err(Failure::Cancelled)
        } else if !self.recalls.is_empty() {
            Err(Failure::DeviceFault)
        } else {
            self.plan.load(&submission, &self.buffers, self.limits)
        };
        let completion = Completion {
            token: submission.token,
            result,
        };
        let request = Request {
            completion,
            opcode: submission.opcode,
            started_ns: self.now_ns,
            unfinished: 1,
        };
        match submission.opcode {
            _ if !self.plan.spans.is_empty() => self.planned_request = self.add_request(request),
            Opcode::Flush if result.is_ok() => self.unflushed.push(request),
            Opcode::Unmap if result.is_ok() => {
                let request = self.add_request(request);
                self.submit(Work::Unmap {
                    range: submission.range,
                    request,
                });
            }
            _ => self.complete(completion),
        }
        true
    }

    #[inline]
    fn add_request(&mut self, request: Request) -> usize {
        let Some(free) = self.free_requests.pop() else {
            self.requests.push(request);
            return self.requests.len() - 1;
        };
        self.requests[free] = request;
        free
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
                        self.submit(Work::Data(data));
                    }
                    Ok(None) => break,
                    Err(failure) => {
                        self.requests[self.planned_request].completion.result = Err(failure);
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
        let Request { completion, opcode, .. } = self.requests[request];
        let is_write = opcode == Opcode::Write;
        completion.result?;
        if self.draining {
            return Err(Failure::Cancelled);
        } else if !self.recalls.is_empty() {
            return Err(Failure::DeviceFault);
        }
        let next = self.plan.spans.last_mut().expect("the plan is not empty");
        // Mappings start on a page, so the offset tells how the address is aligned.
        let is_direct = next.offset + next.bytes <= next.memory.direct_bytes.get()
            && next.offset & (info.memory_alignment - 1) == 0;
        let (mut bounce, mut bytes_max) = (None, DIRECT_BYTES_MAX);
        if !is_direct {
            if self.bounce.is_none() {
                let pool = bounce_pool::<D>().inspect_err(|error| log::error!("{error}"));
                self.bounce = Some(pool.map_err(|_| Failure::Internal)?);
            }
            // The thread's last buffers are for sessions that have none.
            let acquire = if self.bounce_buffers == 0 {
                BufferPool::try_acquire
            } else {
                BufferPool::try_acquire_spare
            };
            let pool = self
                .bounce
                .as_ref()
                .filter(|_| self.bounce_buffers < BOUNCE_BUFFERS_PER_SESSION_MAX);
            let Some(buffer) = pool.and_then(acquire) else {
                return if pool.is_some_and(BufferPool::is_stranded) {
                    Err(Failure::DeviceFault)
                } else {
                    Ok(None)
                };
            };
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
        *if is_direct {
            &mut self.counts.direct_bytes
        } else {
            &mut self.counts.bounced_bytes
        } += span.bytes as u64;
        self.bounce_buffers += usize::from(!is_direct);
        Ok(Some(Data {
            span,
            bounce,
            is_write,
            request,
        }))
    }

    #[inline(always)]
    fn submit(&mut self, work: Work) {
        let mut transfer = self.spare_transfers.pop().unwrap_or_default();
        (transfer.work, transfer.mailbox) = (work, Some(self.mailbox.clone()));
        self.transfers_in_flight += 1;
        self.channel.submit(transfer);
    }

    fn reap(&mut self) -> bool {
        let first = self.spare_transfers.len();
        self.spare_transfers.append(&mut self.mailbox.finished.borrow_mut());
        self.transfers_in_flight -= self.spare_transfers.len() - first;
        for index in first..self.spare_transfers.len() {
            let transfer = &mut self.spare_transfers[index];
            let mut result = transfer.result.map_err(|_| Failure::DeviceFault);
            let request = match std::mem::take(&mut transfer.work) {
                Work::Data(Data {
                    span,
                    bounce,
                    is_write,
                    request,
                }) => {
                    self.bounce_buffers -= usize::from(bounce.is_some());
                    if let Some(buffer) = bounce.filter(|_| !is_write && result.is_ok()) {
                        span.memory.memory().write(span.offset, &buffer[..span.bytes]);
                    }
                    if span.memory.is_poisoned() || (result.is_err() && span.has_been_lost()) {
                        self.broken.get_or_insert(Broken::Poisoned);
                        result = Err(Failure::Permanent);
                    }
                    request
                }
                Work::Unmap { request, .. } => request,
                Work::Flush => {
                    self.end_flush(result);
                    continue;
                }
            };
            let outcome = &mut self.requests[request].completion.result;
            *outcome = result.and(*outcome);
            self.finish_step(request);
        }
        self.spare_transfers.len() > first
    }

    fn end_flush(&mut self, result: Result<(), Failure>) {
        while let Some(mut write) = self.flushing.pop() {
            write.completion.result = result.and(write.completion.result);
            self.count_and_complete(write);
        }
    }

    /// Fails the requests whose transfers are past the deadline, once the device cannot touch their memory any more.
    #[cold]
    fn fail_overdue(&mut self) -> bool {
        if self.mailbox.late.get() == 0 {
            self.recalls.put_back();
        } else {
            let taken_back = self
                .recalls
                .take_back(self.mailbox.overdue.borrow().iter().filter_map(Overdue::direct));
            let failed = |error: &_| log::error!("a Gusli client's memory cannot be taken from its bdev: {error}");
            if !taken_back.inspect_err(failed).unwrap_or(false) {
                return false;
            }
        }
        let overdue = self.mailbox.overdue.take();
        self.transfers_in_flight -= overdue.len();
        for transfer in &overdue {
            match *transfer {
                Overdue::Step {
                    request, is_bounced, ..
                } => {
                    self.bounce_buffers -= usize::from(is_bounced);
                    self.requests[request].completion.result = Err(Failure::DeviceFault);
                    self.finish_step(request);
                }
                Overdue::Flush => self.end_flush(Err(Failure::DeviceFault)),
            }
        }
        !overdue.is_empty()
    }

    #[inline(always)]
    fn finish_step(&mut self, index: usize) {
        let request = &mut self.requests[index];
        request.unfinished -= 1;
        if request.unfinished > 0 {
            return;
        }
        self.free_requests.push(index);
        let request = *request;
        if request.opcode != Opcode::Read && request.completion.result.is_ok() && self.writes_through {
            self.unflushed.push(request);
        } else {
            self.count_and_complete(request);
        }
    }

    #[inline(always)]
    fn count_and_complete(
        &mut self,
        Request {
            completion,
            opcode,
            started_ns,
            ..
        }: Request,
    ) {
        let counts = &mut self.counts;
        let (count, bytes, latencies) = match opcode {
            Opcode::Read => (&mut counts.reads, &mut counts.read_bytes, &mut counts.read_latencies),
            Opcode::Write => (
                &mut counts.writes,
                &mut counts.written_bytes,
                &mut counts.write_latencies,
            ),
            _ => return self.complete(completion),
        };
        (*count, *bytes) = (*count + 1, *bytes + completion.result.unwrap_or(0));
        latencies.record(self.now_ns - started_ns);
        self.complete(completion);
    }

    /// Stock Gusli has no flush, so a write is durable before it completes. Those that wait share the next flush.
    fn flush(&mut self) {
        if self.flushing.is_empty() && !self.unflushed.is_empty() {
            std::mem::swap(&mut self.flushing, &mut self.unflushed);
            self.submit(Work::Flush);
        }
    }

    #[inline]
    fn complete(&mut self, completion: Completion) {
        self.counts.errors += u64::from(completion.result.is_err());
        self.completed.push_back(completion);
    }
}
