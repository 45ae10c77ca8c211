//! One request's window of a client's memory: copying between it and the target's buffers, and lending it to devices.
//!
//! Invariants:
//! - A window counts in its grant's fence until it and all of its loans have been dropped.
//! - A copy counts only if the memory was whole and granted after it. So an upload never stores what the client wrote
//!   after taking its memory back, nor zeros in the place of lost pages.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::rc::Rc;

use kantele_runtime::{ForeignSpan, Lender, to_usize, yield_now};
use kantele_token::Window;

use crate::client_memory::{ClientMemory, Warmth};
use crate::grants::Grant;
use crate::loan::lend;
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
    #[error("the shared memory has shrunk, or its file system is full")]
    Shrunk,
    #[error(
        "the window has pages that the client has never touched, and the target allocates at most {mib_max} MiB of \
         such pages for all clients together (client_memory_mib); write to the memory before offering it"
    )]
    Untouched { mib_max: usize },
}

/// A span of a client's memory. A clone is the same window.
#[derive(Clone)]
pub struct ShmWindow(Rc<OpenWindow>);

struct OpenWindow {
    grant: Grant,
    span: Range<usize>,
    /// The end of the last bytes that have been copied or lent.
    reached: Cell<usize>,
    /// The segments with untouched pages that the window has reserved.
    reserved: OnceCell<Vec<usize>>,
}

impl ShmWindow {
    /// The first `bytes` of a token's window. All of the window must lie inside the memory.
    pub fn new(grant: Grant, window: Window, bytes: u64) -> Result<Self, WindowError> {
        assert!(bytes <= window.bytes);
        let start = to_usize(window.address);
        if start.saturating_add(to_usize(window.bytes)) > grant.granted.memory.bytes() {
            return Err(WindowError::OutsideGrant);
        }
        if let Some(fence) = &grant.granted.fence {
            fence.enter();
        }
        let window = Self(Rc::new(OpenWindow {
            grant,
            span: start..start + to_usize(bytes),
            reached: Cell::new(start),
            reserved: OnceCell::new(),
        }));
        window.check()?;
        Ok(window)
    }

    fn memory(&self) -> &ClientMemory {
        &self.0.grant.granted.memory
    }

    /// Reserves the pages that the target would be the first to touch. Call this once, before any copy. What has not
    /// been reached by the time that the window is dropped goes back to the budget.
    pub async fn budget_untouched_pages(&self) -> Result<(), WindowError> {
        let memory = self.memory();
        let mut untouched = Vec::new();
        let mut surveys = 0;
        for number in segments_of(&self.0.span) {
            memory.note_visit(number);
            if memory.is_covered(number) {
                continue;
            }
            if memory.has_untouched_pages(number, &self.0.span) {
                untouched.push(number);
            }
            surveys += 1;
            if surveys % SURVEYS_PER_TURN == 0 {
                yield_now().await;
            }
        }
        if untouched.is_empty() {
            return Ok(());
        }
        if memory.try_reserve(&untouched) {
            self.0.reserved.set(untouched).expect("a window reserves once");
            return Ok(());
        }
        let mib_max = memory.allocated_bytes_max() >> 20;
        Err(WindowError::Untouched { mib_max })
    }

    pub fn bytes(&self) -> usize {
        self.0.span.len()
    }

    /// Fails if the memory is no longer the client's, or no longer the target's to use.
    pub fn check(&self) -> Result<(), WindowError> {
        if self.memory().has_shrunk() {
            return Err(WindowError::Shrunk);
        }
        if self.0.grant.granted.is_revoked() {
            return Err(WindowError::Revoked);
        }
        Ok(())
    }

    /// Where a range of the window lies in the memory. The range is about to be used.
    fn reach(&self, range: Range<usize>) -> Result<Range<usize>, WindowError> {
        assert!(range.end <= self.bytes());
        self.check()?;
        let span = self.0.span.start + range.start..self.0.span.start + range.end;
        self.0.reached.update(|reached| reached.max(span.end));
        Ok(span)
    }

    /// Fills the bytes from `offset` of the window on.
    pub async fn write(&self, offset: usize, source: &[u8]) -> Result<(), WindowError> {
        let span = self.reach(offset..offset + source.len())?;
        let warmth = self.memory().write(span.start, source);
        if warmth == Warmth::Cold && source.len() >= YIELD_BYTES_MIN {
            yield_now().await;
        }
        self.check()
    }

    /// Copies out the bytes from `offset` of the window on.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<(), WindowError> {
        let span = self.reach(offset..offset + target.len())?;
        self.memory().read(span.start, target);
        self.check()
    }

    /// The window as memory that devices may read into. Only a client with a fence can tell when they are done.
    pub fn as_lender(&self) -> Option<Box<dyn Lender>> {
        self.0.grant.granted.fence.as_ref()?;
        Some(Box::new(self.clone()))
    }
}

impl Lender for ShmWindow {
    fn lend(&self, range: Range<usize>, alignment: usize) -> Option<ForeignSpan> {
        // A mapping starts at a page, and no device needs more.
        if !(self.0.span.start + range.start).is_multiple_of(alignment) {
            return None;
        }
        let span = self.reach(range).ok()?;
        Some(lend(self.0.clone(), span))
    }
}

impl AsRef<ClientMemory> for OpenWindow {
    fn as_ref(&self) -> &ClientMemory {
        &self.grant.granted.memory
    }
}

impl Drop for OpenWindow {
    fn drop(&mut self) {
        let granted = &self.grant.granted;
        if let Some(reserved) = self.reserved.get() {
            granted.memory.settle(reserved, &(self.span.start..self.reached.get()));
        }
        if let Some(fence) = &granted.fence {
            fence.leave();
        }
    }
}
