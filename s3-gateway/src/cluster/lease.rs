//! A target's lease in etcd, as far as the target may rely on it.
//!
//! Invariants:
//! - It is relied on for half of its time, counted from before the renewal was sent. So it has not ended in etcd.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use kantele_etcd::LeaseId;
use kantele_runtime::since_boot;

/// Every request asks it, so it shares no cache line with what is written often.
#[derive(Default)]
#[repr(align(128))]
pub struct TargetLease {
    id: AtomicI64,
    /// In milliseconds, as [`since_boot`] counts them.
    until_ms: AtomicU64,
}

impl TargetLease {
    /// The latest lease, whether or not it still holds.
    pub fn id(&self) -> LeaseId {
        LeaseId(self.id.load(Ordering::Acquire))
    }

    /// Whether this lease is the target's, and may be relied on.
    pub fn holds(&self, id: LeaseId) -> bool {
        // The deadline is read first, so that a new lease's deadline never vouches for an old lease.
        let until = Duration::from_millis(self.until_ms.load(Ordering::Acquire));
        self.id() == id && since_boot() < until
    }

    /// Notes that etcd has granted or renewed a lease of `time`, in answer to a call that began at `asked`.
    pub fn extend(&self, id: LeaseId, asked: Duration, time: Duration) {
        let until_ms = (asked + time / 2).as_millis().try_into().unwrap_or(u64::MAX);
        self.id.store(id.0, Ordering::Release);
        self.until_ms.store(until_ms, Ordering::Release);
    }

    pub fn end(&self) {
        self.until_ms.store(0, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_half_of_the_latest_lease_holds() {
        let minute = Duration::from_secs(60);
        let lease = TargetLease::default();
        lease.extend(LeaseId(1), since_boot(), minute);
        assert!(lease.holds(LeaseId(1)) && !lease.holds(LeaseId(2)));

        let second_ago = since_boot() - Duration::from_secs(1);
        lease.extend(LeaseId(1), second_ago, Duration::from_secs(2));
        assert!(!lease.holds(LeaseId(1)));
    }
}
