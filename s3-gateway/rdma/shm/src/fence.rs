//! Two words of shared memory, by which a client takes its memory back without waiting for the server to run.
//!
//! A transfer counts itself, and then looks whether the fence is closed. The client closes the fence, and then looks at
//! the count. So at least one of them sees the other: a client that finds no transfer knows that none will begin.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use gusli_wire::SharedMemory;

/// The size of a fence's file.
pub const FENCE_BYTES: usize = 8;
const CLOSED_OFFSET: usize = 0;
const TRANSFERS_OFFSET: usize = 4;

pub struct Fence(SharedMemory);

impl Fence {
    /// Maps a file that has [`FENCE_BYTES`] or more, and cannot shrink.
    pub fn map(file: BorrowedFd<'_>) -> io::Result<Self> {
        SharedMemory::map(file, FENCE_BYTES).map(Self)
    }

    fn closed(&self) -> &AtomicU32 {
        self.0.u32_at(CLOSED_OFFSET)
    }

    fn transfers(&self) -> &AtomicU32 {
        self.0.u32_at(TRANSFERS_OFFSET)
    }

    /// For the client: forbids further transfers.
    pub(crate) fn close(&self) {
        self.closed().store(1, SeqCst);
    }

    /// For the client: whether some transfer may still use the memory.
    pub(crate) fn has_transfers(&self) -> bool {
        self.transfers().load(SeqCst) != 0
    }

    /// For the server: counts a transfer. It may use the memory only if the fence is open after this call.
    pub fn enter(&self) {
        self.transfers().fetch_add(1, SeqCst);
    }

    /// For the server: ends a transfer, which touches the memory no more.
    pub fn leave(&self) {
        self.transfers().fetch_sub(1, SeqCst);
    }

    /// For the server. If the fence is open, the copies before this call have read bytes that the client still offered.
    pub fn is_closed(&self) -> bool {
        fence(Acquire);
        self.closed().load(SeqCst) != 0
    }
}
