//! Sleeping until a descriptor is readable, and waking a thread that sleeps so.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};

/// Returns when one of the descriptors is readable, after `limit`, or earlier for a signal.
pub fn wait_readable(descriptors: [Option<BorrowedFd<'_>>; 2], limit: Duration) {
    let mut watched: Vec<_> = descriptors
        .into_iter()
        .flatten()
        .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN))
        .collect();
    // A limit that is too long to express is no limit.
    let limit = Timespec::try_from(limit).ok();
    // A signal only ends the wait early.
    let _ = rustix::event::poll(&mut watched, limit.as_ref());
}

/// A descriptor that is readable from the time that it is set until it is cleared.
pub struct Wakeup(OwnedFd);

impl Wakeup {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn set(&self) {
        // This fails only when the counter is full, and then the descriptor is readable too.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // This fails only when the counter is zero already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
