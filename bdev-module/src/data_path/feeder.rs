//! Starting a session's submissions in order, and feeding their pieces to the device, within the session's share of a turn.
//!
//! Invariants:
//! - While the plan is not empty, its request has one unfinished step that stands for the rest of the plan.
//! - No piece of a request starts after an earlier piece has failed.
//! - One poll takes at most [`STEPS_PER_POLL`] steps, and none after [`BYTES_PER_POLL`] have been moved.

use std::collections::VecDeque;

use gusli_wire::{Failure, Opcode, Submission};
use kantele_runtime::Channel;

use super::bounce::BOUNCE_BUFFER_BYTES;
use super::device_queue::DeviceQueue;
use super::ledger::{Ledger, RequestKey};
use super::plan::{ExportLimits, Plan};
use super::standing::{Broken, Standing};
use super::transfer::{Piece, Work};
use crate::shm::ClientBuffers;

/// The size of a transfer that is not bounced.
const DIRECT_BYTES_MAX: usize = 1 << 20;
/// A session's share of one turn, in steps. A step starts one transfer, or one request that needs none.
const STEPS_PER_POLL: usize = 64;
/// A session's share of one turn, in bytes. A device in memory copies while it is being submitted to.
const BYTES_PER_POLL: usize = 1 << 20;
/// Checking one range of a scatter list counts as much as moving this many bytes.
const BYTES_PER_RANGE_CHECKED: usize = 64;
/// The device is told of a transfer this many steps ahead.
const STEPS_FORETOLD: usize = 2;

// Every block size that an export may have divides a bounce buffer, and so divides both kinds of piece.
const _: () = assert!(DIRECT_BYTES_MAX.is_multiple_of(BOUNCE_BUFFER_BYTES));

pub struct Feeder {
    /// Private copies of the submissions that have not been started.
    pub waiting: VecDeque<Submission>,
    plan: Plan,
    /// The request whose spans are in the plan.
    planned: RequestKey,
    /// The device needs its memory to start at a multiple of this power of two.
    memory_alignment: usize,
}

impl Feeder {
    pub fn new(limits: ExportLimits, memory_alignment: usize) -> Self {
        Self {
            waiting: VecDeque::new(),
            plan: Plan::new(limits),
            planned: RequestKey::default(),
            memory_alignment,
        }
    }

    /// Whether anything is left to start.
    pub fn has_work(&self) -> bool {
        !self.plan.is_empty() || !self.waiting.is_empty()
    }

    /// Starts as much as the session's share of this turn allows, and returns whether that was anything.
    pub fn feed<C: Channel>(
        &mut self,
        buffers: &ClientBuffers,
        device: &mut DeviceQueue<C>,
        ledger: &mut Ledger,
        standing: &mut Standing,
    ) -> bool {
        let mut steps = 0;
        let mut bytes = 0;
        while steps < STEPS_PER_POLL && bytes < BYTES_PER_POLL {
            if !device.has_room() {
                // Room may be long in coming, and other sessions must not wait behind this one meanwhile.
                device.bounce.stop_waiting();
                break;
            }
            if self.plan.is_empty() {
                if let Some(later) = self.waiting.get(STEPS_FORETOLD) {
                    device.expect(later.range.device_offset);
                }
                if let Some(request_bytes) = self.start_usual_request(buffers, device, ledger, standing) {
                    bytes += request_bytes;
                    steps += 1;
                    continue;
                }
                let Some(submission) = self.waiting.pop_front() else {
                    break;
                };
                self.start_request(&submission, buffers, device, ledger, standing);
                // A scatter list takes time to check, even one that is refused.
                bytes += self.plan.discard_list() * BYTES_PER_RANGE_CHECKED;
            }
            if !self.plan.is_empty() {
                if let Some(later) = self.plan.later_span(STEPS_FORETOLD) {
                    device.expect(later.device_offset);
                }
                let Some(piece_bytes) = self.start_piece(device, ledger, standing) else {
                    break;
                };
                bytes += piece_bytes;
            }
            steps += 1;
        }
        steps > 0
    }

    /// Starts the next submission if it is one direct transfer, and returns its bytes. Any other is left for the plan.
    #[inline(always)]
    fn start_usual_request<C: Channel>(
        &mut self,
        buffers: &ClientBuffers,
        device: &mut DeviceQueue<C>,
        ledger: &mut Ledger,
        standing: &Standing,
    ) -> Option<usize> {
        let submission = self.waiting.front()?;
        let span = self.plan.lone_span(submission, buffers)?;
        let bytes = span.bytes;
        let is_one_transfer = bytes <= DIRECT_BYTES_MAX && span.is_direct(self.memory_alignment);
        if !is_one_transfer || !standing.takes_requests() || device.has_recalls() {
            return None;
        }
        ledger.count_direct(bytes);
        device.submit(Work::Data(Piece {
            span,
            bounce: None,
            is_write: submission.opcode == Opcode::Write,
            request: ledger.start(submission, bytes as u64),
        }));
        self.waiting.pop_front();
        Some(bytes)
    }

    /// Checks a submission, and enters it in the ledger. A read or a write leaves its spans in the plan.
    #[inline]
    fn start_request<C: Channel>(
        &mut self,
        submission: &Submission,
        buffers: &ClientBuffers,
        device: &mut DeviceQueue<C>,
        ledger: &mut Ledger,
        standing: &Standing,
    ) {
        let checked = if !standing.takes_requests() {
            Err(Failure::Cancelled)
        } else if device.has_recalls() {
            Err(Failure::DeviceFault)
        } else {
            self.plan.load(submission, buffers)
        };
        match (submission.opcode, checked) {
            (Opcode::Read | Opcode::Write, Ok(bytes)) => {
                debug_assert!(!self.plan.is_empty());
                self.planned = ledger.start(submission, bytes);
            }
            (Opcode::Unmap, Ok(bytes)) => device.submit(Work::Unmap {
                range: submission.range,
                request: ledger.start(submission, bytes),
            }),
            (Opcode::Flush, Ok(_)) => ledger.start_flush_request(submission),
            _ => ledger.complete_at_once(submission, checked),
        }
    }

    /// Gives the device the next piece of the plan, or else fails the plan's request.
    /// Returns the bytes that were started, or `None` if the piece has to wait for a bounce buffer.
    #[inline]
    fn start_piece<C: Channel>(
        &mut self,
        device: &mut DeviceQueue<C>,
        ledger: &mut Ledger,
        standing: &mut Standing,
    ) -> Option<usize> {
        let piece = match self.next_piece(device, ledger, standing) {
            Ok(Some(piece)) => piece,
            Ok(None) => return None,
            Err(failure) => {
                self.plan.clear();
                device.bounce.stop_waiting();
                ledger.finish_step(self.planned, Err(failure));
                return Some(0);
            }
        };
        let bytes = piece.span.bytes;
        match piece.bounce {
            Some(_) => ledger.count_bounced(bytes),
            None => ledger.count_direct(bytes),
        }
        // The last piece takes over the step that stood for the plan.
        if !self.plan.is_empty() {
            ledger.add_step(self.planned);
        }
        device.submit(Work::Data(piece));
        Some(bytes)
    }

    /// Cuts the next piece off the plan, or returns `None` if the piece has to wait for a bounce buffer.
    #[inline]
    fn next_piece<C: Channel>(
        &mut self,
        device: &mut DeviceQueue<C>,
        ledger: &Ledger,
        standing: &mut Standing,
    ) -> Result<Option<Piece>, Failure> {
        let request = ledger.request(self.planned);
        if let Some(failure) = request.failure() {
            return Err(failure);
        }
        if standing.is_draining {
            return Err(Failure::Cancelled);
        }
        if device.has_recalls() {
            return Err(Failure::DeviceFault);
        }

        let is_write = request.is_write();
        let mut bounce = None;
        let span;
        if self.plan.next_span().is_direct(self.memory_alignment) {
            span = self.plan.take_piece(DIRECT_BYTES_MAX);
        } else {
            let Some(mut taken) = device.bounce.try_take()? else {
                return Ok(None);
            };
            span = self.plan.take_piece(BOUNCE_BUFFER_BYTES);
            if is_write {
                span.memory.shm().read(span.offset, &mut taken.buffer[..span.bytes]);
            }
            bounce = Some(taken);
        }

        // This comes after the copy, which reads zeros where the client has shrunk its file.
        if span.memory.is_poisoned() {
            if bounce.is_some() {
                device.bounce.note_released();
            }
            standing.note_broken(Broken::Poisoned);
            return Err(Failure::Permanent);
        }
        Ok(Some(Piece {
            span,
            bounce,
            is_write,
            request: self.planned,
        }))
    }
}
