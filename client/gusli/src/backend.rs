//! What a device asks of the code that carries its requests out.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use crate::request_table::RequestTable;

/// One kind of device: a server's, a local one, or a dummy.
pub trait Backend: Send {
    /// Starts queued requests. This never blocks.
    fn start(&mut self, requests: &mut RequestTable);

    /// Finishes the requests that are done, and does the backend's own housekeeping. This never blocks.
    fn reap(&mut self, requests: &mut RequestTable, now: Instant);

    /// Returns when there may be something to do, when `wake` is readable, or after `limit`.
    fn sleep(&mut self, requests: &RequestTable, wake: Option<BorrowedFd<'_>>, limit: Duration);

    /// Lets go of the device, within a bounded time.
    fn close(&mut self, _: &mut RequestTable) {}
}
