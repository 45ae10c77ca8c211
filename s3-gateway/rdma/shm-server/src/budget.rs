//! A limit in bytes that all threads draw from, and one client's part of it.
//!
//! Invariants:
//! - The bytes that a budget has handed out are those that its shares hold, and never more than its limit.
//! - A share grows to at most three quarters of what the other shares leave. So no client takes all from the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct Budget {
    bytes_max: usize,
    used_bytes: AtomicUsize,
}

impl Budget {
    pub fn new(bytes_max: usize) -> Arc<Self> {
        Arc::new(Self {
            bytes_max,
            used_bytes: AtomicUsize::new(0),
        })
    }

    pub fn bytes_max(&self) -> usize {
        self.bytes_max
    }
}

/// What one client holds of a budget. Dropping the share gives all of that back.
pub struct Share {
    budget: Arc<Budget>,
    held_bytes: usize,
}

impl Share {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self {
            budget: budget.clone(),
            held_bytes: 0,
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Takes all of the bytes or none, and returns whether it took them.
    pub fn try_take(&mut self, bytes: usize) -> bool {
        if bytes == 0 {
            return true;
        }
        let add = |used: usize| {
            let left_by_others = self.budget.bytes_max - (used - self.held_bytes);
            let has_room = self.held_bytes + bytes <= left_by_others / 4 * 3;
            has_room.then_some(used + bytes)
        };
        let is_taken = self.budget.used_bytes.fetch_update(Relaxed, Relaxed, add).is_ok();
        if is_taken {
            self.held_bytes += bytes;
        }
        is_taken
    }

    pub fn give_back(&mut self, bytes: usize) {
        assert!(bytes <= self.held_bytes);
        self.held_bytes -= bytes;
        self.budget.used_bytes.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.give_back(self.held_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn greedy_share(budget: &Arc<Budget>) -> Share {
        let mut share = Share::new(budget);
        while share.try_take(1) {}
        share
    }

    #[test]
    fn each_client_leaves_a_quarter_of_what_it_found() {
        let budget = Budget::new(64);
        let shares = [(); 3].map(|()| greedy_share(&budget));
        assert_eq!(shares.each_ref().map(Share::held_bytes), [48, 12, 3]);
        drop(shares);
        assert_eq!(greedy_share(&budget).held_bytes(), 48);
    }
}
