//! The heap memory that all connections together may hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub struct Budget {
    limit: AtomicUsize,
    used: AtomicUsize,
}

impl Budget {
    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Relaxed);
    }

    /// For a new connection, which leaves a quarter to those that are there.
    pub fn admit(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        self.take(bytes, self.limit.load(Relaxed) / 4 * 3)
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        self.take(bytes, self.limit.load(Relaxed))
    }

    /// Whether connections should keep within their own charge, to leave the rest for more of them.
    pub fn is_tight(&self) -> bool {
        self.used.load(Relaxed) > self.limit.load(Relaxed) / 4
    }

    fn take(self: &Arc<Self>, bytes: usize, limit: usize) -> Option<Charge> {
        self.used
            .fetch_update(Relaxed, Relaxed, |used| {
                used.checked_add(bytes).filter(|&total| total <= limit)
            })
            .ok()?;
        Some(Charge(self.clone(), bytes))
    }
}

pub struct Charge(Arc<Budget>, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Relaxed);
    }
}
