//! Copying between the target's buffers and one request's window. The client cannot reach the buffers, so what was
//! checked is what is stored, and only verified bytes are delivered.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use kantele_runtime::{to_usize, yield_now};
use kantele_token::Window;

use crate::client_memory::{Warmth, segments_of};
use crate::grants::Grant;

/// A survey of one segment takes some microseconds.
const SURVEYS_PER_TURN: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum WindowError {
    #[error("the window is not inside the shared memory")]
    OutsideGrant,
    #[error("the shared memory has been taken back")]
    Revoked,
    #[error(
        "the window has pages that the client has never touched, and the target allocates at most {mib_max} MiB of \
         such pages (client_memory_mib); write to the memory before offering it"
    )]
    Untouched { mib_max: usize },
}

/// A span of a client's memory, which is copied once, from its start on.
pub struct ShmWindow {
    grant: Grant,
    /// What has not been copied yet.
    span: Range<usize>,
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
        Ok(Self { grant, span })
    }

    /// Checks that the target can afford the pages that it would be the first to touch. Call this before any copy.
    ///
    /// A refusal must fail the request, and not decline it: `kantele-client` answers a decline by handing the same
    /// memory over anew, which would wipe out what has been counted for it.
    pub async fn budget_untouched_pages(&self) -> Result<(), WindowError> {
        let memory = &self.grant.granted.memory;
        let mut untouched = Vec::new();
        let mut surveys = 0;
        for number in segments_of(&self.span) {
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
        if untouched.is_empty() || memory.try_charge(&untouched) {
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
        if self.grant.granted.memory.write(offset, source) == Warmth::Cold {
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
