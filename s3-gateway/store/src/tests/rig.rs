//! What the tests share: disks, and an open store with blocking calls.

use kantele_runtime::Device;

use crate::format::{Address, BLOCK_BYTES, blob};
use crate::simulator::data;
use crate::simulator::disk::{Disk, total};
use crate::simulator::medium::Kind;
use crate::simulator::scheduler::{self, block_on};
use crate::space::{Allocation, Blob};
use crate::{
    Bucket, Change, Content, Description, Error, LocalStore, Mode, Object, OpenError, Options, SettingsFields, Store,
    Upload, Usage,
};

pub const MIB: u64 = 1 << 20;
/// The log is small, so that it wraps often.
pub const LOG_BLOCKS: u32 = 64;
pub const PLAIN: Description = Description {
    time_ms: 0,
    attributes: b"",
};

pub fn disk(name: &str, bytes: u64) -> Disk {
    Disk::new(name, Kind::Garbling, 4096, bytes)
}

/// A new disk with the same contents.
pub fn copy_of(original: &Disk, name: &str, bytes: u64) -> Disk {
    let copy = disk(name, bytes);
    copy.state().medium = original.state().medium.clone();
    copy
}

pub fn options(mode: Mode) -> Options {
    let mut options = Options::new(mode, fastrand::u128(..).to_le_bytes());
    options.log_blocks = Some(LOG_BLOCKS);
    options
}

/// How many writes these disks have taken.
pub fn writes(disks: &[Disk]) -> u64 {
    total(disks, |state| state.writes)
}

/// Opens a store that must be refused, and checks that nothing was written.
pub fn refusal(disks: &[Disk], options: Options) -> OpenError {
    let writes_before = writes(disks);
    let Err(error) = block_on(Store::open(disks, options)) else {
        panic!("the store opened");
    };
    assert_eq!(writes(disks), writes_before);
    assert_eq!(scheduler::io_in_flight(), 0);
    error
}

/// Flips a bit in the byte that lies so far behind an address. Doing it again mends the damage.
pub fn flip(disks: &[Disk], address: Address, byte: usize) {
    let block = address.block() + (byte / BLOCK_BYTES) as u64;
    let medium = &mut disks[address.device()].state().medium;
    medium.alter(block, |bytes| bytes[byte % BLOCK_BYTES] ^= 1);
}

/// An open store with one bucket.
pub struct Rig {
    pub store: Store<Disk>,
    pub local: LocalStore<Disk>,
    /// In the store's order.
    pub disks: Vec<Disk>,
}

impl Rig {
    /// Formats a store on blank disks.
    pub fn new(disks: &[Disk]) -> Self {
        Self::create(disks, |_| {})
    }

    /// As [`Rig::new`], with other options.
    pub fn create(disks: &[Disk], adjust: impl FnOnce(&mut Options)) -> Self {
        // Stores on disks of different names get different ids.
        let seed = disks[0].info().name.bytes().map(u64::from).sum();
        scheduler::reset(seed);
        let mut options = options(Mode::CreateIfBlank);
        adjust(&mut options);
        let rig = Self::open_with(disks, options);
        block_on(rig.store.create_bucket("bucket", PLAIN)).unwrap();
        rig
    }

    pub fn open(disks: &[Disk], mode: Mode) -> Self {
        Self::open_with(disks, options(mode))
    }

    pub fn open_with(disks: &[Disk], options: Options) -> Self {
        let (store, owner) = block_on(Store::open(disks, options)).unwrap();
        scheduler::spawn(owner.run());
        Self {
            local: data::local(&store, 8, 4),
            disks: store.devices(),
            store,
        }
    }

    /// Returns the disks, also those that were added.
    pub fn close(self) -> Vec<Disk> {
        let disks = self.store.devices();
        block_on(self.local.close());
        self.store.close();
        scheduler::run_until_idle();
        disks
    }

    pub fn reopen(self) -> Self {
        Self::open(&self.close(), Mode::Existing)
    }

    /// Opens the store again after a power cut.
    pub fn cut_power(self) -> Self {
        scheduler::kill_process();
        for disk in &self.disks {
            disk.state().medium.cut_power();
        }
        Self::open(&self.disks, Mode::Existing)
    }

    /// Sets the bucket's quota, with 0 for none, and its class.
    pub fn configure(&self, quota_bytes: u64, is_cache: bool) {
        let new = SettingsFields {
            quota_bytes: quota_bytes.try_into().ok(),
            is_cache,
            ..SettingsFields::default()
        };
        let old = self.store.snapshot().settings(&self.bucket());
        block_on(self.store.configure_bucket(&self.bucket(), &old, new)).unwrap();
    }

    pub fn usage(&self) -> Usage {
        self.store.snapshot().usage(&self.bucket())
    }

    pub fn copy(&self, source: &str, key: &str) -> Result<(), Error> {
        let change = Change::copy_object(&self.object(source).unwrap(), &self.bucket(), key, PLAIN, None)?;
        block_on(self.store.commit_one(change))
    }

    pub fn rename(&self, source: &str, key: &str) -> Result<(), Error> {
        let change = Change::rename_object(&self.object(source).unwrap(), &self.bucket(), key, PLAIN, None)?;
        block_on(self.store.commit_one(change))
    }

    pub fn bucket(&self) -> Bucket {
        self.store.snapshot().bucket("bucket").unwrap()
    }

    pub fn object(&self, key: &str) -> Option<Object> {
        self.store.snapshot().object(&self.bucket(), key)
    }

    pub fn content(&self, key: &str) -> Content {
        self.object(key).expect("the object is missing").content
    }

    pub fn put(&self, key: &str, bytes: &[u8]) -> Result<(), Error> {
        let content = block_on(data::write(&self.local, bytes))?;
        self.commit(key, content)
    }

    /// Stores content that has been written already.
    pub fn commit(&self, key: &str, content: Content) -> Result<(), Error> {
        block_on(self.store.put_object(&self.bucket(), key, PLAIN, content, None))
    }

    /// Puts the same bytes under one key after another until the store is full, and returns how many fitted.
    pub fn fill(&self, key: impl Fn(usize) -> String, bytes: &[u8]) -> usize {
        let mut stored = 0;
        loop {
            match self.put(&key(stored), bytes) {
                Ok(()) => stored += 1,
                Err(Error::Full) => return stored,
                Err(error) => panic!("unexpected: {error}"),
            }
        }
    }

    /// Content that has real extents, and nothing written to them.
    pub fn unwritten(&self, bytes: u64) -> Content {
        let blocks = blob::blocks(bytes);
        let mut allocation = Allocation::empty(self.store.shared.space.clone());
        allocation.grow(blocks, blocks).unwrap();
        Content::from(Blob {
            bytes,
            allocation,
            checksums: (0..blob::checksum_count(bytes)).collect(),
        })
    }

    pub fn get(&self, key: &str) -> Result<Vec<u8>, Error> {
        let content = self.content(key);
        block_on(data::read(&self.local, &content, 0..content.bytes()))
    }

    pub fn get_range(&self, key: &str, range: std::ops::Range<usize>) -> Result<Vec<u8>, Error> {
        let range = range.start as u64..range.end as u64;
        block_on(data::read(&self.local, &self.content(key), range))
    }

    pub fn delete(&self, key: &str) {
        block_on(self.store.delete_object(&self.bucket(), key, None)).unwrap();
    }

    pub fn start_upload(&self, key: &str) -> Upload {
        block_on(self.store.create_upload(&self.bucket(), key, PLAIN)).unwrap()
    }

    pub fn put_part(&self, upload: &Upload, number: u16, bytes: &[u8]) -> Result<(), Error> {
        let content = block_on(data::write(&self.local, bytes))?;
        block_on(self.store.put_part(upload, number, PLAIN, content))
    }

    /// Completes an upload with all its parts.
    pub fn complete(&self, upload: &Upload) -> Result<(), Error> {
        let parts: Vec<_> = self.store.snapshot().parts(upload, 0).collect();
        block_on(self.store.complete_upload(upload, &parts, PLAIN, None))
    }

    pub fn checkpoint(&self) {
        block_on(self.store.checkpoint()).unwrap();
    }

    /// Where a block lies of an object that was written whole.
    pub fn address(&self, key: &str, block: u32) -> Address {
        self.content(key).blob().layout.address(block)
    }

    /// The free space, once the store has come to rest.
    pub fn free_bytes(&self) -> u64 {
        scheduler::run_until_idle();
        self.store.status().free_bytes
    }
}
