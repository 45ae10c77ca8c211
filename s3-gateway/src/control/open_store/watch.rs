//! Noticing that an open store needs attention: it has been taken away, or it has halted and its devices work again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::{Device, sleep};
use kantele_store::{Error as StoreError, Lease, OpenError, Store};

const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// The time between two probes of devices that do not work.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// The least time between one mount and the next. Reads fail during each mount, so the pause doubles for as long as the
/// store keeps halting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RemountPause(Duration);

impl RemountPause {
    pub const MIN: Self = Self(Duration::from_secs(1));
    const MAX: Self = Self(Duration::from_secs(16));

    /// The pause that follows this one. `served_for` is how long the last mount was up, or zero if it failed.
    pub fn next(self, served_for: Duration) -> Self {
        let has_lasted = served_for > 2 * Self::MAX.0;
        if has_lasted {
            Self::MIN
        } else {
            Self(Self::MAX.0.min(2 * self.0))
        }
    }
}

/// Whether the failure of a device keeps the store from taking writes until it is mounted anew.
pub fn is_halted<D: Device>(store: &Store<D>) -> bool {
    matches!(store.status().refusal, Some(StoreError::Halted(_)))
}

/// The watch over one mount, or over a store whose last mount failed.
pub struct Watch<D: Device> {
    /// `None` if the last mount failed.
    pub store: Option<Store<D>>,
    pub devices: Vec<D>,
    pub lease: Arc<Lease>,
    pub pause: RemountPause,
}

impl<D: Device> Watch<D> {
    /// Returns when the store has been taken away, or when it needs a new mount that is likely to work.
    pub async fn until_trouble(self) {
        let mut next_probe = Instant::now() + self.pause.0;
        while self.lease.displacement().is_none() {
            sleep(WATCH_INTERVAL).await;
            let needs_remount = self.store.as_ref().is_none_or(is_halted);
            if !needs_remount || Instant::now() < next_probe {
                continue;
            }
            if self.is_mount_worth_trying().await {
                return;
            }
            next_probe = Instant::now() + PROBE_INTERVAL;
        }
    }

    async fn is_mount_worth_trying(&self) -> bool {
        match kantele_store::probe(&self.devices, &self.lease).await {
            Ok(()) => true,
            // A mount makes room on the host from the store's own free space, but that is no reason to try for ever.
            Err(OpenError::Store(cause)) if cause.is_host_full() => self.pause != RemountPause::MAX,
            Err(_) => false,
        }
    }
}
