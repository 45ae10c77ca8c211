//! Checking a submission, and keeping its spans until they go to the device.
//!
//! Invariants:
//! - A request is checked whole before any of it runs. After a failed check the plan is empty.
//! - A scatter list is copied out of the client's memory once, and only the copy is checked and used.
//! - The plan holds the spans of one request at a time.

use gusli_wire::{Failure, Opcode, Range, ScatterHeader, Submission};
use kantele_runtime::to_usize;

use super::span::Span;
use crate::shm::ClientBuffers;

/// The ranges of one scatter list.
pub const RANGES_MAX: u32 = 65_536;

/// What an export allows of a request.
#[derive(Clone, Copy)]
pub struct ExportLimits {
    /// A power of two.
    pub block_bytes: u64,
    pub device_bytes: u64,
    pub read_only: bool,
}

impl ExportLimits {
    /// Checks that a range is some whole blocks of the device.
    #[inline]
    fn check_on_device(self, range: Range) -> Result<(), Failure> {
        let is_aligned = (range.bytes | range.device_offset) & (self.block_bytes - 1) == 0;
        let end = range.device_offset.checked_add(range.bytes);
        let is_inside = end.is_some_and(|end| end <= self.device_bytes);
        if range.bytes > 0 && is_aligned && is_inside {
            Ok(())
        } else {
            Err(Failure::BadParameters)
        }
    }

    /// Checks a range against the device and against the client's buffers.
    #[inline(always)]
    fn span_of(self, range: Range, buffers: &ClientBuffers) -> Result<Span, Failure> {
        self.check_on_device(range)?;
        let (memory, offset) = buffers.resolve(range.address, range.bytes)?;
        Ok(Span {
            memory: memory.clone(),
            offset,
            bytes: to_usize(range.bytes),
            device_offset: range.device_offset,
        })
    }
}

/// The part of one request that has not gone to the device yet. Its storage is reused from request to request.
pub struct Plan {
    limits: ExportLimits,
    /// Last first, so that the next span is popped.
    spans: Vec<Span>,
    /// The private copy of a scatter list's ranges.
    list: Vec<u8>,
}

impl Plan {
    pub fn new(limits: ExportLimits) -> Self {
        assert!(limits.block_bytes.is_power_of_two());
        Self {
            limits,
            spans: Vec::new(),
            list: Vec::new(),
        }
    }

    /// Checks a submission, and returns the byte count that its completion will carry if it succeeds.
    /// A read or a write leaves its spans in the plan.
    #[inline]
    pub fn load(&mut self, submission: &Submission, buffers: &ClientBuffers) -> Result<u64, Failure> {
        debug_assert!(self.is_empty());
        let range = submission.range;
        match submission.opcode {
            Opcode::Unknown => Err(Failure::BadParameters),
            // A larger count would read as the code of a failure.
            Opcode::Nothing => Ok(range.bytes.min(i64::MAX.cast_unsigned())),
            Opcode::Write | Opcode::Unmap if self.limits.read_only => Err(Failure::Permanent),
            Opcode::Flush => Ok(0),
            Opcode::Unmap => {
                self.limits.check_on_device(range)?;
                Ok(range.bytes)
            }
            Opcode::Read | Opcode::Write if submission.is_scatter => {
                let total = self.load_list(range, buffers);
                if total.is_err() {
                    self.clear();
                }
                total
            }
            Opcode::Read | Opcode::Write => {
                self.spans.push(self.limits.span_of(range, buffers)?);
                Ok(range.bytes)
            }
        }
    }

    /// The span of a read or a write that has one range and passes every check. The plan stays empty.
    #[inline(always)]
    pub fn lone_span(&self, submission: &Submission, buffers: &ClientBuffers) -> Option<Span> {
        let is_allowed = match submission.opcode {
            Opcode::Read => true,
            Opcode::Write => !self.limits.read_only,
            _ => false,
        };
        if !is_allowed || submission.is_scatter {
            return None;
        }
        self.limits.span_of(submission.range, buffers).ok()
    }

    fn load_list(&mut self, place: Range, buffers: &ClientBuffers) -> Result<u64, Failure> {
        self.copy_list(place, buffers)?;
        // This cannot overflow: there are at most 2^16 ranges, each inside a mapping of at most 2^44 bytes.
        let mut total_bytes = 0;
        for range in self.list.rchunks_exact(Range::BYTES).map(Range::decode) {
            self.spans.push(self.limits.span_of(range, buffers)?);
            total_bytes += range.bytes;
        }
        Ok(total_bytes)
    }

    /// Copies the ranges of the scatter list that lies at `place` in the client's memory.
    fn copy_list(&mut self, place: Range, buffers: &ClientBuffers) -> Result<(), Failure> {
        if place.bytes < ScatterHeader::BYTES as u64 {
            return Err(Failure::BadParameters);
        }
        let (memory, offset) = buffers.resolve(place.address, place.bytes)?;
        let mut header = [0; ScatterHeader::BYTES];
        memory.shm().read(offset, &mut header);
        let header = ScatterHeader::decode(&header).ok_or(Failure::BadParameters)?;

        let list_bytes = header.ranges as usize * Range::BYTES;
        let fits_place = (ScatterHeader::BYTES + list_bytes) as u64 <= place.bytes;
        if !(1..=RANGES_MAX).contains(&header.ranges) || !fits_place {
            return Err(Failure::BadParameters);
        }
        self.list.resize(list_bytes, 0);
        memory.shm().read(offset + ScatterHeader::BYTES, &mut self.list);
        Ok(())
    }

    /// Discards the copy of the last scatter list, and returns how many ranges it had.
    #[inline]
    pub fn discard_list(&mut self) -> usize {
        let ranges = self.list.len() / Range::BYTES;
        self.list.clear();
        ranges
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// The span that comes next, in a plan that is not empty.
    #[inline]
    pub fn next_span(&self) -> &Span {
        self.spans.last().expect("the plan is not empty")
    }

    /// The span that comes so many places behind the next.
    #[inline]
    pub fn later_span(&self, places: usize) -> Option<&Span> {
        self.spans.iter().nth_back(places)
    }

    /// Takes the next span, or as much of its front as `bytes_max` allows.
    #[inline]
    pub fn take_piece(&mut self, bytes_max: usize) -> Span {
        match self.spans.last_mut() {
            Some(next) if next.bytes > bytes_max => next.split_front(bytes_max),
            _ => self.spans.pop().expect("the plan is not empty"),
        }
    }

    /// Drops what is left of a request that has failed.
    pub fn clear(&mut self) {
        self.spans.clear();
    }
}
