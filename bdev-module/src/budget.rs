//! What one process may hold over all of its sessions, so that it cannot use up what the others need.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub struct Budget {
    per_process_max: u64,
    total_max: u64,
    held: Arc<Mutex<Held>>,
}

#[derive(Default)]
struct Held {
    total: u64,
    by_pid: HashMap<i32, u64>,
}

/// Gives its amount back when dropped.
pub struct Claim {
    held: Arc<Mutex<Held>>,
    pid: i32,
    amount: u64,
}

impl Budget {
    /// One process may have a quarter.
    pub fn new(total_max: u64) -> Self {
        Self {
            per_process_max: total_max / 4,
            total_max,
            held: Arc::default(),
        }
    }

    pub fn claim(&self, pid: i32, amount: u64) -> Option<Claim> {
        let mut held = self.held.lock().unwrap();
        let own = held.by_pid.get(&pid).copied().unwrap_or(0).saturating_add(amount);
        if own > self.per_process_max || held.total + amount > self.total_max {
            return None;
        }
        held.total += amount;
        held.by_pid.insert(pid, own);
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
        held.total -= self.amount;
        if let Some(left) = held
            .by_pid
            .remove(&self.pid)
            .map(|own| own - self.amount)
            .filter(|&left| left > 0)
        {
            held.by_pid.insert(self.pid, left);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_process_leaves_room_for_others() {
        let budget = Budget::new(40);
        let mut claims = vec![budget.claim(1, 10).unwrap()];
        assert!(budget.claim(1, 1).is_none() && budget.claim(2, u64::MAX).is_none());
        claims.extend((2..=4).map(|pid| budget.claim(pid, 10).unwrap()));
        assert!(budget.claim(5, 1).is_none());
        claims.clear();
        assert!(budget.held.lock().unwrap().by_pid.is_empty() && budget.claim(1, 10).is_some());
    }
}
