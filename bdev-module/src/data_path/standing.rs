//! Whether a session's data path can go on.

use std::time::Duration;

use gusli_wire::Corrupt;

/// How long a client may keep a ring's lock that the server needs. It allows for a client that was descheduled.
pub const LOCK_HELD_MAX: Duration = Duration::from_secs(5);

/// What a client has done that ends its session.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Broken {
    #[error(transparent)]
    Corrupt(#[from] Corrupt),
    #[error("the client has held a ring's lock for {LOCK_HELD_MAX:?}")]
    LockHeld,
    #[error("the client shrank its shared memory, or another process maps it too")]
    Poisoned,
}

/// The reasons for which a session starts no more requests. Once set, each stays set.
#[derive(Default)]
pub struct Standing {
    /// The session has ended, and waits only for the device.
    pub is_draining: bool,
    /// The first thing that the client broke.
    pub broken: Option<Broken>,
}

impl Standing {
    #[inline]
    pub fn takes_requests(&self) -> bool {
        self.broken.is_none() && !self.is_draining
    }

    /// Whether completions can still be posted. A client that has lost a buffer is told which requests failed.
    #[inline]
    pub fn can_post(&self) -> bool {
        matches!(self.broken, None | Some(Broken::Poisoned))
    }

    #[cold]
    pub fn note_broken(&mut self, cause: Broken) {
        self.broken.get_or_insert(cause);
    }
}
