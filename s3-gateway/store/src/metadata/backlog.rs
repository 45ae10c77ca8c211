//! The records that are in the log's ring, kept in RAM until a spill or a checkpoint takes them over.
//!
//! Invariants:
//! - Each stretch starts where the one before it ends, and the last ends at the log's end.
//! - No stretch runs across the start of a checkpoint. So a checkpoint replaces a spill wholly, or not at all.

use std::collections::VecDeque;

use crate::format::{Frame, LogPosition};
use crate::slice::{Slice, Work};

/// A stretch takes no further batch once it has this size, and is then worth a spill.
const STRETCH_BYTES: usize = if cfg!(test) { 64 << 10 } else { 4 << 20 };
/// Records are kept in chunks of this size, so that none is ever moved.
const CHUNK_BYTES: usize = Frame::BYTES_MAX / 4;

/// The records of batches that follow each other.
pub struct Stretch {
    /// The first of the batches.
    pub start: LogPosition,
    /// The batch behind the last.
    pub end: LogPosition,
    pub(super) chunks: Vec<Vec<u8>>,
    pub bytes: usize,
    is_closed: bool,
}

#[derive(Default)]
pub struct Backlog {
    stretches: VecDeque<Stretch>,
}

impl Backlog {
    /// Keeps the records of the batch that lies from `start` to `end`.
    pub(super) async fn push(&mut self, mut payload: &[u8], start: LogPosition, end: LogPosition, slice: &mut Slice) {
        if self.stretches.back().is_none_or(|last| last.is_closed) {
            self.stretches.push_back(Stretch {
                start,
                end,
                chunks: Vec::new(),
                bytes: 0,
                is_closed: false,
            });
        }
        let stretch = self.stretches.back_mut().expect("there is a stretch");
        stretch.end = end;
        stretch.bytes += payload.len();
        stretch.is_closed = stretch.bytes >= STRETCH_BYTES;
        while !payload.is_empty() {
            if stretch.chunks.last().is_none_or(|chunk| chunk.len() == CHUNK_BYTES) {
                stretch.chunks.push(Vec::with_capacity(CHUNK_BYTES));
            }
            let chunk = stretch.chunks.last_mut().expect("there is a chunk");
            let (fitting, rest) = payload.split_at(payload.len().min(CHUNK_BYTES - chunk.len()));
            chunk.extend_from_slice(fitting);
            payload = rest;
            slice.spend(Work::bytes(fitting.len())).await;
        }
    }

    /// Makes the next batch start a new stretch.
    pub(super) fn cut(&mut self) {
        if let Some(last) = self.stretches.back_mut() {
            last.is_closed = true;
        }
    }

    /// Drops the stretches that a checkpoint has taken over, now that the ring counts from `log_start`.
    pub fn forget_before(&mut self, log_start: LogPosition) {
        self.stretches
            .retain(|stretch| stretch.end.sequence > log_start.sequence);
    }

    pub fn has_a_full_stretch(&self) -> bool {
        self.stretches.iter().any(|stretch| stretch.bytes >= STRETCH_BYTES)
    }

    /// The stretch that a spill would take next. After a spill that failed there is none, until a checkpoint has
    /// closed the gap.
    pub fn next(&self, log_start: LogPosition) -> Option<&Stretch> {
        self.stretches.front().filter(|oldest| oldest.start == log_start)
    }

    pub fn take_next(&mut self) -> Option<Stretch> {
        self.stretches.pop_front()
    }
}
