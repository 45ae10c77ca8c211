//! Copying between the target's buffers and one request's window. The client cannot reach the buffers, so what was
//! checked is what is stored, and only verified bytes are delivered.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use kantele_runtime::{to_usize, yield_now};
use kantele_token::Window;

use crate::client_memory::Warmth;
use crate::grants::Grant;
use crate::segments::segments_of;

/// A survey of one segment takes some microseconds.
const SURVEYS_PER_TURN: usize = 8;
/// A cold copy of fewer bytes takes too little time to be worth a turn of its own.
const YIELD_BYTES_MIN: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum WindowError {
    #[error("the window is not inside the shared memory")]
    OutsideGrant,
    #[error("the shared memory has been taken back")]
    Revoked,
    #[error(
        "the window has pages that the client has never touched, and the target allocates at most {mib_max} MiB of \
         such pages for all clients together (client_memory_mib); write to the memory before offering it"
    )]
    Untouched { mib_max: usize },
}

/// A span of a client's memory, which is copied once, from its start on.
pub struct ShmWindow {
    grant: Grant,
    /// What has not been copied yet.
    span: Range<usize>,
    /// Where the span began.
    start: usize,
    /// The segments with untouched pages that the window has reserved.
    reserved: Vec<usize>,
}

impl ShmWindow {
    /// The first `bytes` of a token's window. All of the window must lie inside the memory.
    pub fn new(grant: Grant, window: Window, bytes: u64) -> Result<Self, WindowError> {
        assert!(bytes <= window.bytes);
        let start = to_usize(window.address);
        if start.saturating_add(to_usize(window.bytes)) > grant.granted.memory.bytes() {
            return Err(WindowError::OutsideGrant);
        }
        let span = start..start + to_usize(bytes);
        Ok(Self {
            grant,
            span,
            start,
            reserved: Vec::new(),
        })
    }

    /// Reserves the pages that the target would be the first to touch. Call this once, before any copy. What has not
    /// been copied by the time that the window is dropped goes back to the budget.
    pub async fn budget_untouched_pages(&mut self) -> Result<(), WindowError> {
        debug_assert!(self.reserved.is_empty());
        let memory = &self.grant.granted.memory;
        let mut untouched = Vec::new();
        let mut surveys = 0;
        for number in segments_of(&self.span) {
            memory.note_visit(number);
            if memory.is_covered(number) {
                continue;
            }
            if memory.has_untouched_pages(number, &self.span) {
                untouched.push(number);
            }
            surveys += 1;
            if surveys % SURVEYS_PER_TURN == 0 {
                yield_now().await;
            }
        }
        if untouched.is_empty() || memory.try_reserve(&untouched) {
            self.reserved = untouched;
            return Ok(());
        }
        let mib_max = memory.allocated_bytes_max() >> 20;
        Err(WindowError::Untouched { mib_max })
    }

    pub fn remaining_bytes(&self) -> usize {
        self.span.len()
    }

    /// Passes over the next `bytes`, and returns their offset in the memory.
    fn advance(&mut self, bytes: usize) -> Result<usize, WindowError> {
        assert!(bytes <= self.span.len());
        if self.grant.granted.is_revoked.load(Relaxed) {
            return Err(WindowError::Revoked);
        }
        let offset = self.span.start;
        self.span.start += bytes;
        Ok(offset)
    }

    /// Fills the window's next bytes.
    pub async fn write(&mut self, source: &[u8]) -> Result<(), WindowError> {
        let offset = self.advance(source.len())?;
        let warmth = self.grant.granted.memory.write(offset, source);
        if warmth == Warmth::Cold && source.len() >= YIELD_BYTES_MIN {
            yield_now().await;
        }
        Ok(())
    }

    /// Copies out the window's next bytes.
    pub fn read(&mut self, target: &mut [u8]) -> Result<(), WindowError> {
        let offset = self.advance(target.len())?;
        self.grant.granted.memory.read(offset, target);
        Ok(())
    }
}

impl Drop for ShmWindow {
    fn drop(&mut self) {
        if !self.reserved.is_empty() {
            let copied = self.start..self.span.start;
            self.grant.granted.memory.settle(&self.reserved, &copied);
        }
    }
}
