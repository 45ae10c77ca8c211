//! Whether this process may still act as a store's owner. A [`Tenure`](crate::Tenure) renews it, and all threads ask.
//!
//! Invariants:
//! - Asking a valid lease takes no lock, and asking an unlimited one reads no clock.
//! - A lease that was revoked has its failure set before it stops being valid, so nobody waits for its renewal.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use kantele_runtime::{since_boot, sleep};

use crate::error::Error;
use crate::format::narrow;

/// The end of a lease that never ends.
const UNLIMITED: u64 = u64::MAX;
/// How often a task looks at a lease whose renewal is late.
const RENEWAL_POLL: Duration = Duration::from_millis(5);

/// Every request asks it, so it shares no cache line with what is written often.
#[repr(align(128))]
pub struct Lease {
    /// When the lease ends, in milliseconds as [`since_boot`] counts them.
    until_ms: AtomicU64,
    /// Why the last renewal failed, if it did.
    failure: Mutex<Option<Error>>,
}

impl Lease {
    /// The lease for storage that no other machine can reach.
    pub fn unlimited() -> Self {
        Self {
            until_ms: AtomicU64::new(UNLIMITED),
            failure: Mutex::default(),
        }
    }

    #[inline]
    pub fn is_valid(&self) -> bool {
        let until_ms = self.until_ms.load(Ordering::Acquire);
        until_ms == UNLIMITED || since_boot() < Duration::from_millis(until_ms)
    }

    /// Returns once the lease is valid, or fails with the reason why it is not. So it waits for a renewal that is late,
    /// as after a pause. The device's deadline bounds that wait.
    pub async fn confirm(&self) -> Result<(), Error> {
        while !self.is_valid() {
            if let Some(failure) = self.failure() {
                return Err(failure);
            }
            sleep(RENEWAL_POLL).await;
        }
        Ok(())
    }

    /// The error that says who has taken the store away for good, if anyone has.
    pub fn displacement(&self) -> Option<Error> {
        self.failure().filter(|cause| matches!(cause, Error::Displaced { .. }))
    }

    fn failure(&self) -> Option<Error> {
        self.failure.lock().unwrap().clone()
    }

    /// Makes the lease end at this time, as [`since_boot`] counts.
    pub(crate) fn renew(&self, until: Duration) {
        self.until_ms.store(narrow(until.as_millis()), Ordering::Release);
        *self.failure.lock().unwrap() = None;
    }

    /// Takes note of why a renewal failed. What is left of the lease still holds.
    pub(crate) fn fail_to_renew(&self, cause: Error) {
        *self.failure.lock().unwrap() = Some(cause);
    }

    /// Ends the lease now.
    pub(crate) fn revoke(&self, cause: Error) {
        self.fail_to_renew(cause);
        self.until_ms.store(0, Ordering::Release);
    }
}
