//! What one process may hold over all of its sessions, so that it cannot use up what the others need.
//!
//! Invariants:
//! - The total is the sum of the claims that are alive, and is within the budget.
//! - No process holds more than a quarter of the budget.
//! - A process whose claims have all been dropped has no entry.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::peer::ProcessId;

/// A limited amount of something, such as connections or mapped bytes.
pub struct Budget {
    per_process_max: u64,
    total_max: u64,
    held: Arc<Mutex<Held>>,
}

#[derive(Default)]
struct Held {
    total: u64,
    by_process: HashMap<ProcessId, u64>,
}

impl Held {
    fn of(&self, pid: ProcessId) -> u64 {
        self.by_process.get(&pid).copied().unwrap_or(0)
    }
}

/// A process's part of a budget. Dropping the claim gives its amount back.
pub struct Claim {
    held: Arc<Mutex<Held>>,
    pid: ProcessId,
    amount: u64,
}

impl Budget {
    /// A budget of `total_max`, of which one process may have a quarter.
    pub fn new(total_max: u64) -> Self {
        Self {
            per_process_max: total_max / 4,
            total_max,
            held: Arc::default(),
        }
    }

    /// Claims an amount for a process, or returns `None` if that would exceed the process's share or the budget.
    pub fn claim(&self, pid: ProcessId, amount: u64) -> Option<Claim> {
        let mut held = self.held.lock().unwrap();
        let of_process = held.of(pid).saturating_add(amount);
        let total = held.total.saturating_add(amount);
        if of_process > self.per_process_max || total > self.total_max {
            return None;
        }
        held.total = total;
        held.by_process.insert(pid, of_process);
        Some(Claim {
            held: self.held.clone(),
            pid,
            amount,
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut held = self.held.lock().unwrap();
        let of_process = held.of(self.pid);
        assert!(self.amount <= of_process && of_process <= held.total);
        held.total -= self.amount;
        if of_process == self.amount {
            held.by_process.remove(&self.pid);
        } else {
            held.by_process.insert(self.pid, of_process - self.amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_process_leaves_room_for_others() {
        let budget = Budget::new(40);
        let claim = |pid, amount| budget.claim(ProcessId(pid), amount);
        let mut claims = vec![claim(1, 10).unwrap()];
        assert!(claim(1, 1).is_none());
        assert!(claim(2, u64::MAX).is_none());

        claims.extend((2..=4).map(|pid| claim(pid, 10).unwrap()));
        assert!(claim(5, 1).is_none());

        claims.clear();
        assert!(budget.held.lock().unwrap().by_process.is_empty());
        assert!(claim(1, 10).is_some());
    }
}
