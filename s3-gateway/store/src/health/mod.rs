//! Whether a store may be written to: what its failures have left behind, and whether it is still ours.
//!
//! Invariants:
//! - A refusal is never lifted or replaced. Only a new mount, with a new `Health`, writes again.

pub mod lease;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use crate::error::Error;

/// After a write has found the host full, freed space goes back to the host at once for this many rounds of unmapping.
const HOST_FULL_ROUNDS: u32 = 60;

/// The failures that one mount of a store has met. All threads share it, and asking it takes no lock.
/// Every write asks, so it shares no cache line with what is written often.
#[derive(Default)]
#[repr(align(128))]
pub struct Health {
    /// Why nothing may be written any more.
    refusal: OnceLock<Error>,
    /// Why the last checkpoint was given up. Nothing may grow until a checkpoint has fitted on the host.
    checkpoint_failure: Mutex<Option<Error>>,
    /// Whether there is a `checkpoint_failure`.
    is_checkpoint_owed: AtomicBool,
    /// The rounds of unmapping for which the host's file system still counts as full.
    host_full_rounds: AtomicU32,
}

impl Health {
    /// Makes every later write fail with this error, unless there is an earlier refusal.
    pub fn refuse(&self, error: Error) {
        self.refusal.get_or_init(|| error);
    }

    /// Refuses all later writes because a write or a flush of metadata has failed. Nobody knows what the disk holds
    /// now; only a mount can find out. Returns the refusal, which may be an earlier one.
    pub fn halt(&self, cause: Error) -> Error {
        let refusal = self.refusal.get_or_init(|| {
            // A store that has been taken over is closed, and does not wait for its bdevs as the message says.
            let is_displaced = matches!(cause, Error::Displaced { .. });
            let halted = Error::Halted(Arc::new(cause));
            if !is_displaced {
                log::error!("{halted}");
            }
            halted
        });
        refusal.clone()
    }

    /// Why writes are refused, if they are.
    pub fn refusal(&self) -> Option<Error> {
        self.refusal.get().cloned()
    }

    pub fn is_writable(&self) -> bool {
        self.refusal.get().is_none()
    }

    pub fn require_writable(&self) -> Result<(), Error> {
        match self.refusal() {
            Some(refusal) => Err(refusal),
            None => Ok(()),
        }
    }

    /// Takes note of how a checkpoint ended: with the reason for which it was given up, or with none.
    pub fn end_checkpoint(&self, failure: Option<Error>) {
        let mut checkpoint_failure = self.checkpoint_failure.lock().unwrap();
        self.is_checkpoint_owed.store(failure.is_some(), Ordering::Relaxed);
        *checkpoint_failure = failure;
    }

    /// Whether the last checkpoint was given up.
    pub fn is_checkpoint_owed(&self) -> bool {
        self.is_checkpoint_owed.load(Ordering::Relaxed)
    }

    /// Fails with the reason for which the last checkpoint was given up, if it was.
    pub fn require_last_checkpoint(&self) -> Result<(), Error> {
        match &*self.checkpoint_failure.lock().unwrap() {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    /// Takes note of a write's error, in case it says that the host is full.
    pub fn note_failure(&self, error: &Error) {
        if error.is_host_full() {
            self.host_full_rounds.store(HOST_FULL_ROUNDS, Ordering::Relaxed);
        }
    }

    /// Whether a write has lately found the host's file system full.
    pub fn is_host_full(&self) -> bool {
        self.host_full_rounds.load(Ordering::Relaxed) > 0
    }

    /// Counts a round of unmapping. Enough of them with no further failure mean that the host has room again.
    pub fn count_unmap_round(&self) {
        let one_less = |rounds: u32| rounds.checked_sub(1);
        // It fails only if the count is zero already.
        let _ = self
            .host_full_rounds
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_less);
    }
}
