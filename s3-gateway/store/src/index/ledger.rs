//! What each bucket holds, and its settings. They follow from the entries, and are kept so that asking costs nothing.
//!
//! Invariants:
//! - A bucket has an account exactly while it has objects, bytes in parts, or settings.
//! - `caches` lists the accounts that have `cache`, and `cached` is the sum of their `objects`.

use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use imbl::{OrdMap, OrdSet};

use super::entry::Entry;
use super::footprint::Footprint;
use crate::format::{BLOCK_BYTES, SettingsFields, blocks_for, key};
use crate::space::{Blocks, Evictable};

/// What some objects take together.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Holdings {
    pub count: u64,
    pub bytes: u64,
    /// Their sizes, each rounded up to whole blocks. Checksums and the padding of parts are left out.
    blocks: u64,
    /// The part of `blocks` that copies have, which other objects may hold too.
    copied_blocks: u64,
    pub footprint: Footprint,
}

impl Holdings {
    pub fn of(object: &Entry, footprint: Footprint) -> Self {
        let bytes = object.content().bytes();
        Self {
            count: 1,
            bytes,
            blocks: blocks_for(bytes),
            copied_blocks: if object.is_copy() { blocks_for(bytes) } else { 0 },
            footprint,
        }
    }

    /// The room on the devices, with that in both checkpoints.
    pub fn room_bytes(self) -> u64 {
        self.blocks * BLOCK_BYTES as u64 + 2 * self.footprint.checkpoint_bytes
    }

    /// As [`Holdings::room_bytes`], without the data of copies.
    pub fn own_room_bytes(self) -> u64 {
        self.room_bytes() - self.copied_blocks * BLOCK_BYTES as u64
    }

    pub fn as_evictable(self) -> Evictable {
        Evictable {
            data: Blocks(self.blocks),
            index: Blocks(blocks_for(self.footprint.checkpoint_bytes)),
        }
    }
}

impl AddAssign for Holdings {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.bytes += other.bytes;
        self.blocks += other.blocks;
        self.copied_blocks += other.copied_blocks;
        self.footprint += other.footprint;
    }
}

impl SubAssign for Holdings {
    fn sub_assign(&mut self, other: Self) {
        self.count -= other.count;
        self.bytes -= other.bytes;
        self.blocks -= other.blocks;
        self.copied_blocks -= other.copied_blocks;
        self.footprint -= other.footprint;
    }
}

/// What all copies of the index share of one cache. The counts start with the mount, or when the bucket becomes a cache.
#[derive(Default)]
pub struct CacheState {
    pub hits: AtomicU64,
    pub misses: AtomicU64,
    pub evictions: AtomicU64,
    /// None of the cache's objects was last used before then.
    pub oldest_use: AtomicU64,
}

#[derive(Clone, Default)]
pub struct Account {
    pub objects: Holdings,
    pub part_bytes: u64,
    /// The entry with the bucket's settings.
    pub settings: Option<Entry>,
    pub cache: Option<Arc<CacheState>>,
}

impl Account {
    /// The bytes that count against a quota.
    pub fn used_bytes(&self) -> u64 {
        self.objects.bytes + self.part_bytes
    }

    pub fn quota_bytes(&self) -> Option<u64> {
        Some(settings_in(self.settings.as_ref()?).quota_bytes?.get())
    }

    fn is_empty(&self) -> bool {
        self.objects.count == 0 && self.part_bytes == 0 && self.settings.is_none()
    }
}

pub fn settings_in(entry: &Entry) -> SettingsFields<'_> {
    SettingsFields::decode(entry.head().attributes()).expect("heads are well-formed")
}

#[derive(Clone, Default)]
pub struct Ledger {
    /// By the bucket's id.
    accounts: OrdMap<u64, Account>,
    caches: OrdSet<u64>,
    cached: Holdings,
}

impl Ledger {
    pub fn account(&self, bucket_id: u64) -> Option<&Account> {
        self.accounts.get(&bucket_id)
    }

    /// The state of a bucket that is a cache.
    pub fn cache(&self, bucket_id: u64) -> Option<&Arc<CacheState>> {
        self.account(bucket_id)?.cache.as_ref()
    }

    /// The id and the account of each cache.
    pub fn caches(&self) -> impl Iterator<Item = (u64, &Account)> {
        self.caches.iter().map(|id| (*id, &self.accounts[id]))
    }

    pub fn cache_count(&self) -> usize {
        self.caches.len()
    }

    /// The objects of all caches.
    pub fn cached(&self) -> Holdings {
        self.cached
    }

    /// Takes note of an entry that has been set.
    pub fn add(&mut self, entry: &Entry, footprint: Footprint) {
        match entry.head().kind() {
            key::OBJECT => self.update(entry, |account| account.objects += Holdings::of(entry, footprint)),
            key::PART => self.update(entry, |account| account.part_bytes += entry.content().bytes()),
            key::SETTINGS => self.update(entry, |account| {
                account.settings = Some(entry.clone());
                let state = account.cache.take();
                if settings_in(entry).is_cache {
                    account.cache = Some(state.unwrap_or_default());
                }
            }),
            _ => {}
        }
    }

    /// Takes note of an entry that has been removed, or that one which has been added already has replaced.
    pub fn subtract(&mut self, entry: &Entry, footprint: Footprint) {
        match entry.head().kind() {
            key::OBJECT => self.update(entry, |account| account.objects -= Holdings::of(entry, footprint)),
            key::PART => self.update(entry, |account| account.part_bytes -= entry.content().bytes()),
            key::SETTINGS => self.update(entry, |account| {
                let removed = account.settings.take_if(|current| current.is_same_version(entry));
                if removed.is_some() {
                    account.cache = None;
                }
            }),
            _ => {}
        }
    }

    /// Changes the account of an entry's bucket, and keeps the invariants.
    fn update(&mut self, entry: &Entry, change: impl FnOnce(&mut Account)) {
        let id = key::bucket_id(entry.key());
        let account = match self.accounts.get_mut(&id) {
            Some(account) => account,
            None => self.accounts.entry(id).or_default(),
        };
        let was_cache = account.cache.is_some();
        if was_cache {
            self.cached -= account.objects;
        }
        change(account);
        let is_cache = account.cache.is_some();
        if is_cache {
            self.cached += account.objects;
        }
        if account.is_empty() {
            self.accounts.remove(&id);
        }
        if is_cache && !was_cache {
            self.caches.insert(id);
        } else if was_cache && !is_cache {
            self.caches.remove(&id);
        }
    }
}
