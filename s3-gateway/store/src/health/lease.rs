//! Whether this process may still act as a store's owner. A [`Tenure`](crate::Tenure) renews it, and all threads ask.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use kantele_runtime::sleep;
use rustix::time::{ClockId, clock_gettime};

use crate::Error;

const UNLIMITED: u64 = u64::MAX;
const RENEWAL_POLL: Duration = Duration::from_millis(5);

/// Unlike `Instant`, this clock goes on while the machine is suspended.
pub(crate) fn now() -> Duration {
    clock_gettime(ClockId::Boottime)
        .try_into()
        .expect("the time since the boot is not negative")
}

pub struct Lease {
    /// As [`now`] counts.
    until_ms: AtomicU64,
    /// Why the last renewal failed.
    failure: Mutex<Option<Error>>,
}

impl Lease {
    /// For storage that no other machine can reach. It never reads a clock.
    pub fn unlimited() -> Self {
        Self {
            until_ms: AtomicU64::new(UNLIMITED),
            failure: Mutex::default(),
        }
    }

    #[inline]
    pub fn is_valid(&self) -> bool {
        let until_ms = self.until_ms.load(Ordering::Acquire);
        until_ms == UNLIMITED || now() < Duration::from_millis(until_ms)
    }

    /// Waits for a renewal that is late, as after a pause. The device's deadline bounds that wait.
    pub async fn confirm(&self) -> Result<(), Error> {
        while !self.is_valid() {
            self.failure().map_or(Ok(()), Err)?;
            sleep(RENEWAL_POLL).await;
        }
        Ok(())
    }

    /// Says who has taken the store away for good, if anyone has.
    pub fn displacement(&self) -> Option<Error> {
        self.failure().filter(|cause| matches!(cause, Error::Displaced { .. }))
    }

    fn failure(&self) -> Option<Error> {
        self.failure.lock().unwrap().clone()
    }

    pub(crate) fn renew(&self, until: Duration) {
        self.until_ms
            .store(crate::format::narrow(until.as_millis()), Ordering::Release);
        self.failure.lock().unwrap().take();
    }

    /// What is left of the lease still holds.
    pub(crate) fn fail_to_renew(&self, cause: Error) {
        self.failure.lock().unwrap().replace(cause);
    }

    pub(crate) fn revoke(&self, cause: Error) {
        self.fail_to_renew(cause);
        self.until_ms.store(0, Ordering::Release);
    }
}
