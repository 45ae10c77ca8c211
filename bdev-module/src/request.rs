//! Checking a submission, and cutting it into the pieces that go to the device. A request is checked whole before any
//! of it runs, and only from private copies.

use gusli_wire::{Failure, Opcode, Range, ScatterHeader, Submission};

use crate::buffers::{Buffers, ClientMemory};

pub const RANGES_MAX: u32 = 65_536;

#[derive(Clone, Copy)]
pub struct Limits {
    /// A power of two.
    pub block_bytes: u64,
    pub device_bytes: u64,
    pub read_only: bool,
}

/// A checked range, or a piece of one.
#[derive(Clone)]
pub struct Span {
    pub memory: ClientMemory,
    pub offset: usize,
    pub bytes: usize,
    pub device_offset: u64,
}

impl Span {
    /// Whether the client has shrunk its file. The kernel fails an I/O on it without a signal; touching it raises one.
    #[cold]
    pub fn has_been_lost(&self) -> bool {
        self.memory.memory().read(self.offset + self.bytes - 1, &mut [0]);
        self.memory.is_poisoned()
    }

    /// Splits off at most `bytes` from the front.
    pub fn split_front(&mut self, bytes: usize) -> Self {
        let front = Self {
            memory: self.memory.clone(),
            bytes: bytes.min(self.bytes),
            ..*self
        };
        self.offset += front.bytes;
        self.device_offset += front.bytes as u64;
        self.bytes -= front.bytes;
        front
    }
}

/// The part of one request that has not gone to the device yet. Its storage is reused from request to request.
#[derive(Default)]
pub struct Plan {
    /// Last first, so that the next is popped.
    pub spans: Vec<Span>,
    list: Vec<u8>,
}

impl Plan {
    /// How many ranges the last scatter list had, once.
    #[inline]
    pub fn checked_ranges(&mut self) -> usize {
        let ranges = self.list.len() / Range::BYTES;
        self.list.clear();
        ranges
    }

    /// Returns the request's total size. After a failure the plan is empty.
    #[inline]
    pub fn load(&mut self, submission: &Submission, buffers: &Buffers, limits: Limits) -> Result<u64, Failure> {
        match submission.opcode {
            Opcode::Nothing => return Ok(submission.range.bytes.min(i64::MAX.cast_unsigned())),
            Opcode::Unknown => return Err(Failure::BadParameters),
            Opcode::Write | Opcode::Unmap if limits.read_only => return Err(Failure::Permanent),
            Opcode::Flush => return Ok(0),
            Opcode::Unmap => return check_on_device(submission.range, limits).map(|()| submission.range.bytes),
            Opcode::Read | Opcode::Write => {}
        }
        if submission.is_scatter {
            return self
                .load_list(submission.range, buffers, limits)
                .inspect_err(|_| self.spans.clear());
        }
        self.spans.push(check(submission.range, buffers, limits)?);
        Ok(submission.range.bytes)
    }

    fn load_list(&mut self, list: Range, buffers: &Buffers, limits: Limits) -> Result<u64, Failure> {
        if list.bytes < ScatterHeader::BYTES as u64 {
            return Err(Failure::BadParameters);
        }
        let (memory, offset) = buffers.resolve(list.address, list.bytes)?;
        let mut header = [0; ScatterHeader::BYTES];
        memory.memory().read(offset, &mut header);
        let ranges = ScatterHeader::decode(&header).map_or(0, |header| header.ranges);
        let bytes = ranges as usize * Range::BYTES;
        if !(1..=RANGES_MAX).contains(&ranges) || (ScatterHeader::BYTES + bytes) as u64 > list.bytes {
            return Err(Failure::BadParameters);
        }
        self.list.resize(bytes, 0);
        memory.memory().read(offset + ScatterHeader::BYTES, &mut self.list);

        let mut total = 0;
        for range in self.list.rchunks_exact(Range::BYTES).map(Range::decode) {
            self.spans.push(check(range, buffers, limits)?);
            total += range.bytes;
        }
        Ok(total)
    }
}

#[inline]
fn check_on_device(range: Range, limits: Limits) -> Result<(), Failure> {
    let aligned = (range.bytes | range.device_offset) & (limits.block_bytes - 1) == 0;
    let inside = range
        .device_offset
        .checked_add(range.bytes)
        .is_some_and(|end| end <= limits.device_bytes);
    if range.bytes > 0 && aligned && inside {
        Ok(())
    } else {
        Err(Failure::BadParameters)
    }
}

#[inline]
fn check(range: Range, buffers: &Buffers, limits: Limits) -> Result<Span, Failure> {
    check_on_device(range, limits)?;
    let (memory, offset) = buffers.resolve(range.address, range.bytes)?;
    Ok(Span {
        memory: memory.clone(),
        offset,
        bytes: kantele_runtime::to_usize(range.bytes),
        device_offset: range.device_offset,
    })
}
