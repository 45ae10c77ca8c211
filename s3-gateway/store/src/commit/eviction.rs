//! Choosing what to evict: the cached object that was used least recently.
//!
//! Invariants:
//! - Only a bucket that is a cache in the committer's own index gives a victim. So a bucket loses nothing once the
//!   change that makes it ordinary has been decided.

use std::sync::atomic::Ordering::Relaxed;

use kantele_runtime::yield_now;
use smallvec::SmallVec;

use crate::index::{Entry, Index, Keeps, Oldest, UseClock};

/// Where a victim may come from.
#[derive(Clone, Copy)]
pub enum Scope {
    /// The cache with this id, which is at its quota.
    Cache(u64),
    /// The store lacks room.
    AnyCache,
}

pub struct Chooser<'a> {
    pub index: &'a mut Index,
    pub clock: &'a UseClock,
    pub keeps: &'a Keeps,
}

impl Chooser<'_> {
    pub async fn choose(&mut self, scope: Scope) -> Option<Entry> {
        let ledger = self.index.ledger();
        let mut caches = SmallVec::<[_; 8]>::new();
        match scope {
            Scope::Cache(id) => caches.push((id, ledger.cache(id)?.clone())),
            Scope::AnyCache => {
                let occupied = ledger.caches().filter(|(_, account)| account.objects.count > 0);
                caches.extend(occupied.filter_map(|(id, account)| Some((id, account.cache.clone()?))));
            }
        }
        caches.sort_by_key(|(_, state)| state.oldest_use.load(Relaxed));

        let mut victim: Option<Entry> = None;
        for (id, state) in caches {
            let could_be_older = |last_use| victim.as_ref().is_none_or(|victim| last_use < victim.last_use());
            if !could_be_older(state.oldest_use.load(Relaxed)) {
                break;
            }
            let oldest = self.oldest_in(id).await;
            let last_use = oldest.as_ref().map_or(u64::MAX, Entry::last_use);
            // What is written next is newer than now, though it may be older than what is shielded.
            state.oldest_use.store(last_use.min(self.clock.now()), Relaxed);
            if oldest.is_some() && could_be_older(last_use) {
                victim = oldest;
            }
        }
        victim
    }

    /// The oldest object of a cache that is not being kept.
    async fn oldest_in(&mut self, bucket_id: u64) -> Option<Entry> {
        loop {
            match self.index.oldest_object(bucket_id) {
                Oldest::Nothing => return None,
                Oldest::Found(entry) if !self.keeps.has(entry.content()) => return Some(entry),
                // Only kept objects are stamped so far ahead, so no other is left.
                Oldest::Found(kept) if kept.last_use() > self.clock.end_of_shield() => return None,
                Oldest::Found(kept) => kept.set_last_use(self.clock.beyond_shields()),
                Oldest::Unfinished => {}
            }
            yield_now().await;
        }
    }
}
