//! The order in which entries were used, and the contents that must not be evicted. Both are in RAM alone.
//!
//! A moment is a count of ticks and, below that, a count of uses. So moments order all uses, and no use reads a clock.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::space::Content;

/// How often [`Store::tick`](crate::Store::tick) is to be called.
pub const TICK_INTERVAL: Duration = Duration::from_secs(1);
const TICK: u64 = 1 << 32;
/// How far a lookup stamps an entry ahead: for at least 3 s it is then newer than whatever is written or read.
const SHIELD: u64 = 4 * TICK;
/// The entries that a mount loads are older than this, in the order of their times.
const FIRST_MOMENT: u64 = 1 << 48;

/// Every use of a cached object writes to it, so it has its cache lines to itself.
#[repr(align(128))]
pub struct UseClock(AtomicU64);

impl Default for UseClock {
    fn default() -> Self {
        Self(AtomicU64::new(FIRST_MOMENT))
    }
}

impl UseClock {
    /// The last use of an entry that a mount has loaded.
    pub fn before_mount(modified_ms: u64) -> u64 {
        modified_ms.min(FIRST_MOMENT - 1)
    }

    /// A moment that is later than all that this has returned.
    pub fn now(&self) -> u64 {
        self.moments(1).start
    }

    /// As [`UseClock::now`], so many times.
    pub fn moments(&self, count: u64) -> Range<u64> {
        let first = self.0.fetch_add(count, Ordering::Relaxed);
        first..first + count
    }

    /// The moment at which a lookup that was made at this one stops shielding its entry.
    pub fn shielded_from(moment: u64) -> u64 {
        moment + SHIELD
    }

    /// The moment at which a lookup that is made now stops shielding its entry.
    pub fn end_of_shield(&self) -> u64 {
        Self::shielded_from(self.now())
    }

    /// A moment that no shield reaches for the next few ticks.
    pub fn beyond_shields(&self) -> u64 {
        self.end_of_shield() + SHIELD
    }

    pub fn tick(&self) {
        self.0.fetch_add(TICK, Ordering::Relaxed);
    }
}

/// While this lives, no object with its content is evicted, and the content stays readable whatever else happens.
pub struct Keep {
    _content: Arc<Content>,
}

/// The contents that are being kept. There are few: one for each object bdev.
#[derive(Default)]
pub struct Keeps(Mutex<Vec<Weak<Content>>>);

impl Keeps {
    pub fn add(&self, content: Content) -> Keep {
        let content = Arc::new(content);
        let mut kept = self.0.lock().unwrap();
        kept.retain(|other| other.strong_count() > 0);
        kept.push(Arc::downgrade(&content));
        Keep { _content: content }
    }

    pub fn has(&self, content: &Content) -> bool {
        let kept = self.0.lock().unwrap();
        let mut alive = kept.iter().filter_map(Weak::upgrade);
        alive.any(|other| other.identity() == content.identity())
    }
}
