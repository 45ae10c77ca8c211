//! One system call on a local device, as plain data.

use crate::request::{Operation, Request, Segment};

/// One call moves less than 2 GiB, and direct I/O must stay aligned.
const CALL_BYTES_MAX: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    Read,
    Write,
    Flush,
    Unmap,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub kind: CallKind,
    /// The memory of a read or a write, as an address with exposed provenance.
    address: usize,
    pub bytes: u64,
    /// In the file.
    pub offset: u64,
}

impl Call {
    /// The calls that carry out a request: one for each segment, or one in all.
    pub fn all_of(request: &Request) -> Vec<Self> {
        let of_segments = |kind| {
            let segments = request.segments.iter();
            segments.map(|segment| Self::of_segment(kind, segment)).collect()
        };
        match request.operation {
            Operation::Read => of_segments(CallKind::Read),
            Operation::Write => of_segments(CallKind::Write),
            Operation::Flush => vec![Self::without_memory(CallKind::Flush, 0, 0)],
            Operation::Unmap { offset, bytes } => vec![Self::without_memory(CallKind::Unmap, offset, bytes)],
        }
    }

    fn of_segment(kind: CallKind, segment: &Segment) -> Self {
        Self {
            kind,
            address: segment.buffer.start.expose_provenance(),
            bytes: segment.buffer.len() as u64,
            offset: segment.offset,
        }
    }

    fn without_memory(kind: CallKind, offset: u64, bytes: u64) -> Self {
        Self {
            kind,
            address: 0,
            bytes,
            offset,
        }
    }

    /// Whether the call is on some whole blocks before `end`. A flush has no range, and always is.
    pub fn fits(self, block_bytes: u64, end: u64) -> bool {
        let is_aligned = (self.bytes | self.offset).is_multiple_of(block_bytes);
        let is_inside = self.offset.checked_add(self.bytes).is_some_and(|own| own <= end);
        self.kind == CallKind::Flush || (self.bytes > 0 && is_aligned && is_inside)
    }

    /// The start of a read's or a write's memory.
    pub fn memory(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// How much of a read or a write the kernel is asked for at once.
    pub fn bytes_at_once(self) -> u32 {
        self.bytes.min(CALL_BYTES_MAX).try_into().expect("the size is capped")
    }

    /// What is left of a read or a write that has moved `done` bytes.
    pub fn after(self, done: u64) -> Self {
        assert!(done <= self.bytes);
        Self {
            kind: self.kind,
            address: self.address + usize::try_from(done).expect("the bytes are within a buffer"),
            bytes: self.bytes - done,
            offset: self.offset + done,
        }
    }
}
