//! Adding changes and evictions to a group, and to the committer's own copy of the index.
//!
//! Invariants:
//! - Between groups, the index here is the published one. Within a group it is ahead by that group's records.
//! - An eviction is a record like any other. It shares the batch of the change that needs its room, where both fit.

use std::rc::Rc;
use std::sync::Arc;

use kantele_runtime::Device;

use super::change::Change;
use super::decide::{Records, decide};
use super::eviction::{Chooser, Scope};
use super::group::Group;
use super::owner_state::OwnerState;
use super::quota::{self, Fit};
use crate::error::{Error, require_within};
use crate::format::{PlainBlob, Record, key};
use crate::index::{CacheState, Entry, Footprint, Holdings, Index};
use crate::slice::Work;
use crate::space::{Blocks, Shortage};

/// Why a change has not joined a group.
pub enum NotStaged {
    /// The change has failed for good.
    Refused(Error),
    /// The store lacks space. The change's caller can wait for that, and the committer must not.
    Short(Shortage),
    /// Evictions for the change have filled the group. It goes on in the next.
    GroupFull,
}

impl From<Error> for NotStaged {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

/// Whether the limits have room for a change.
enum Admission {
    /// They have, and the change adds at most so many bytes to a checkpoint.
    Granted { checkpoint_growth: u64 },
    /// They may have after an eviction. If there is nothing to evict, this is the refusal.
    AfterEviction(Scope, Error),
}

pub struct Stager<D: Device> {
    owner: Rc<OwnerState<D>>,
    pub index: Index,
    /// Why the log's reserve on the host could not be topped up. What is left of the reserve is for deletes.
    pub log_shortage: Option<Error>,
    /// Whether a cache may be beyond its quota, as it is when that has been lowered.
    pub is_trimming: bool,
    /// The room that may still be evicted ahead of need. An object that was larger than that leaves a debt.
    eviction_credit_bytes: i64,
}

impl<D: Device> Stager<D> {
    pub fn new(owner: Rc<OwnerState<D>>) -> Self {
        let index = owner.store.published.index();
        Self {
            owner,
            is_trimming: index.ledger().cache_count() > 0,
            index,
            log_shortage: None,
            eviction_credit_bytes: 0,
        }
    }

    /// Adds a change to the group's batch and to the index, or to neither. Evictions for it stay in both.
    pub async fn stage(&mut self, group: &mut Group, change: &mut Change) -> Result<(), NotStaged> {
        let store = &self.owner.store;
        store.health.require_writable()?;
        // Content from before the store was opened again lies in extents that are free now.
        if change
            .written_content()
            .is_some_and(|content| !content.belongs_to(&store.space))
        {
            return Err(Error::Closed.into());
        }
        if let Change::Evict { bytes, has_evicted } = change {
            return self.evict_bytes(group, bytes, has_evicted).await;
        }
        loop {
            let records = decide(&self.index, change).await?;
            match self.admit(&records)? {
                Admission::Granted { checkpoint_growth } => {
                    return self.stage_records(group, change, records, checkpoint_growth).await;
                }
                Admission::AfterEviction(scope, refusal) => {
                    self.shield_entries_of(&records);
                    self.evict_one(group, scope).await.ok_or(refusal)?;
                }
            }
            if group.is_full() {
                return Err(NotStaged::GroupFull);
            }
        }
    }

    fn admit(&self, records: &Records) -> Result<Admission, Error> {
        for record in records {
            let (head, bytes) = match record {
                Record::Put(head, content) if content.bytes() > 0 => (head, content.bytes()),
                Record::Share(head, _, source) => (head, self.index.get(source).map_or(0, |old| old.content().bytes())),
                _ => continue,
            };
            if quota::check(&self.index, head.key(), bytes)? == Fit::AfterEviction {
                // Only objects that are being kept can be left.
                let scope = Scope::Cache(key::bucket_id(head.key()));
                return Ok(Admission::AfterEviction(scope, Error::Full));
            }
        }
        Ok(match self.owner.store.limits.admit(&self.index, records) {
            Ok(checkpoint_growth) => Admission::Granted { checkpoint_growth },
            Err(index_full) => Admission::AfterEviction(Scope::AnyCache, index_full),
        })
    }

    async fn stage_records(
        &mut self,
        group: &mut Group,
        change: &Change,
        records: Records<'_>,
        checkpoint_growth: u64,
    ) -> Result<(), NotStaged> {
        let bytes_before = group.batch.payload_bytes();
        for record in &records {
            group.batch.push(record);
        }
        let change_bytes = group.batch.payload_bytes() - bytes_before;
        group.slice.spend(Work::bytes(change_bytes)).await;
        let prepared = async {
            require_within(
                "bytes in one commit",
                change_bytes as u64,
                group.change_bytes_max as u64,
            )?;
            self.take_checkpoint_space(group, checkpoint_growth)?;
            // A checkpoint may show a change as soon as it is applied, so the format must have moved by then.
            Ok(self.owner.require_features(change.features()).await?)
        };
        if let Err(reason) = prepared.await {
            group.batch.truncate(bytes_before);
            return Err(reason);
        }

        // Nothing fails from here on.
        group.room_taken_bytes += 2 * checkpoint_growth;
        if let Some(content) = change.written_content() {
            for extent in content.held_extents() {
                group.room_taken_bytes += extent.bytes() as u64;
                group.slice.spend(Work::VISIT).await;
            }
        }
        for record in records {
            let now = self.owner.store.use_clock.now();
            let applying = self.index.apply(record, &mut group.slice, Some(now));
            applying.await.expect("the records were decided against this index");
        }
        match change {
            Change::ConfigureBucket { .. } => self.is_trimming = true,
            Change::EvictOnArrival { index_key, .. } => group.count_eviction(self.cache_of(index_key)),
            _ => {}
        }
        Ok(())
    }

    fn take_checkpoint_space(&self, group: &mut Group, checkpoint_growth: u64) -> Result<(), NotStaged> {
        if checkpoint_growth == 0 {
            return Ok(());
        }
        if let Some(shortage) = &self.log_shortage {
            return Err(shortage.clone().into());
        }
        let checkpoint_bytes = self.index.checkpoint_bytes() + checkpoint_growth;
        let blocks = Blocks::of_checkpoint(checkpoint_bytes);
        // A block holds dozens of records, and asking takes the allocator's lock.
        if blocks > group.checkpoint_blocks {
            let space = &self.owner.store.space;
            space.grow_index(checkpoint_bytes).map_err(NotStaged::Short)?;
            group.checkpoint_blocks = blocks;
        }
        Ok(())
    }
}

/// Evicting.
impl<D: Device> Stager<D> {
    fn cache_of(&self, index_key: &[u8]) -> Arc<CacheState> {
        let cache = self.index.ledger().cache(key::bucket_id(index_key));
        cache.expect("only a cache evicts").clone()
    }

    /// Keeps a change from evicting the objects that it replaces or links to, which could make it fail.
    fn shield_entries_of(&self, records: &Records) {
        let shield = |index_key: &[u8]| {
            if let Some(entry) = self.index.get(index_key) {
                entry.set_last_use(entry.last_use().max(self.owner.store.use_clock.end_of_shield()));
            }
        };
        for record in records {
            match record {
                Record::Put(head, _) | Record::Join(head, ..) | Record::Relabel(head, _) => shield(head.key()),
                Record::Move(head, _, source) | Record::Share(head, _, source) => {
                    shield(head.key());
                    shield(source);
                }
                _ => {}
            }
        }
    }

    async fn choose_victim(&mut self, scope: Scope) -> Option<Entry> {
        let store = &self.owner.store;
        let mut chooser = Chooser {
            index: &mut self.index,
            clock: &store.use_clock,
            keeps: &store.keeps,
        };
        chooser.choose(scope).await
    }

    /// Removes a victim in a group that is not full, and returns the room that it took.
    async fn evict(&mut self, group: &mut Group, victim: Entry) -> u64 {
        debug_assert!(group.has_room_for_eviction());
        group.batch.push(&Record::<PlainBlob>::Remove(victim.key()));
        group.count_eviction(self.cache_of(victim.key()));
        self.index.remove(victim.key());
        let room_bytes = Holdings::of(&victim, Footprint::of_entry(&victim)).room_bytes();
        group.slice.spend(Work::EVICTION).await;
        room_bytes
    }

    async fn evict_one(&mut self, group: &mut Group, scope: Scope) -> Option<u64> {
        let victim = self.choose_victim(scope).await?;
        Some(self.evict(group, victim).await)
    }

    /// Evicts until so many `bytes` of room have been given up, and counts them down. Fails if nothing can be evicted.
    async fn evict_bytes(
        &mut self,
        group: &mut Group,
        bytes: &mut u64,
        has_evicted: &mut bool,
    ) -> Result<(), NotStaged> {
        while *bytes > 0 {
            if group.is_full() {
                return Err(NotStaged::GroupFull);
            }
            let Some(room_bytes) = self.evict_one(group, Scope::AnyCache).await else {
                break;
            };
            *bytes = bytes.saturating_sub(room_bytes);
            *has_evicted = true;
        }
        if *has_evicted { Ok(()) } else { Err(Error::Full.into()) }
    }

    /// Fills up a group with the evictions that nobody waits for.
    pub async fn evict_ahead(&mut self, group: &mut Group, is_checkpoint_running: bool) {
        if self.index.ledger().cache_count() == 0 || !self.owner.store.health.is_writable() {
            self.is_trimming = false;
            return;
        }
        if self.is_trimming {
            self.is_trimming = !self.trim_to_quotas(group).await;
        }
        self.keep_headroom(group, is_checkpoint_running).await;
    }

    /// Evicts from the caches that are beyond their quotas. Returns whether that is done.
    async fn trim_to_quotas(&mut self, group: &mut Group) -> bool {
        let is_over = |index: &Index, id| {
            let account = index.ledger().account(id).expect("a cache has an account");
            account.quota_bytes().is_some_and(|quota| account.used_bytes() > quota)
        };
        let cache_ids: Vec<u64> = self.index.ledger().caches().map(|(id, _)| id).collect();
        for id in cache_ids {
            while is_over(&self.index, id) {
                if !group.has_room_for_eviction() {
                    return false;
                }
                if self.evict_one(group, Scope::Cache(id)).await.is_none() {
                    break;
                }
            }
        }
        true
    }

    /// Evicts for the writes to come, while the store has less room than it should.
    ///
    /// What is evicted stays in use for as long as a reader or a checkpoint holds it. So that this cannot empty the
    /// caches, no more is evicted than twice what has been written, and during a checkpoint no more than just that.
    async fn keep_headroom(&mut self, group: &mut Group, is_checkpoint_running: bool) {
        let mut lacking_bytes = self.owner.store.space.lacking_headroom_bytes();
        if lacking_bytes == 0 {
            self.eviction_credit_bytes = self.eviction_credit_bytes.min(0);
            return;
        }
        let factor = if is_checkpoint_running { 1 } else { 2 };
        let earned = (factor * group.room_taken_bytes).cast_signed();
        self.eviction_credit_bytes = (self.eviction_credit_bytes + earned).min(lacking_bytes.cast_signed());
        while lacking_bytes > 0 && self.eviction_credit_bytes > 0 && group.has_room_for_eviction() {
            let victim = self.choose_victim(Scope::AnyCache).await;
            // What this group has written, or a lookup shields, goes only for a write that needs its room.
            let Some(victim) = victim.filter(|victim| victim.last_use() < group.began) else {
                return;
            };
            let room_bytes = self.evict(group, victim).await;
            lacking_bytes = lacking_bytes.saturating_sub(room_bytes);
            self.eviction_credit_bytes -= room_bytes.cast_signed();
        }
    }
}
