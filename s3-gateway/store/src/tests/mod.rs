//! What the store promises, one case at a time, on the simulator's devices.

mod capacity;
mod damage;
mod decoders;
mod devices;
mod objects;

use kantele_runtime::Device;

use crate::format::{Address, BLOCK_BYTES};
use crate::simulator::data::{self, pattern};
use crate::simulator::disk::{Disk, total};
use crate::simulator::medium::Kind;
use crate::simulator::scheduler::{self, block_on};
use crate::{Bucket, Description, Error, LocalStore, Mode, Object, OpenError, Options, Store, Upload};

const MIB: u64 = 1 << 20;
const LOG_BLOCKS: u32 = 64;
const PLAIN: Description = Description {
    time_ms: 0,
    attributes: b"",
};

fn disk(name: &str, bytes: u64) -> Disk {
    Disk::new(name, Kind::Garbling, 4096, bytes)
}

fn options(mode: Mode) -> Options {
    Options {
        log_blocks: Some(LOG_BLOCKS),
        ..Options::new(mode, fastrand::u128(..).to_le_bytes())
    }
}

fn writes(disks: &[Disk]) -> u64 {
    total(disks, |state| state.writes)
}

/// Opens a store that must be refused, and checks that nothing was written.
fn refusal(disks: &[Disk], options: Options) -> OpenError {
    let before = writes(disks);
    let error = block_on(Store::open(disks, options)).err().expect("the store opened");
    assert_eq!((writes(disks), scheduler::io_in_flight()), (before, 0));
    error
}

fn flip(disks: &[Disk], address: Address, byte: usize) {
    let block = address.block() + (byte / BLOCK_BYTES) as u64;
    disks[address.device()]
        .state()
        .medium
        .alter(block, |bytes| bytes[byte % BLOCK_BYTES] ^= 1);
}

/// An open store with one bucket.
struct Rig {
    store: Store<Disk>,
    local: LocalStore<Disk>,
    /// In the store's order.
    disks: Vec<Disk>,
}

impl Rig {
    fn new(disks: &[Disk]) -> Self {
        Self::create(disks, |_| {})
    }

    fn create(disks: &[Disk], adjust: impl FnOnce(&mut Options)) -> Self {
        scheduler::reset(disks[0].info().name.bytes().map(u64::from).sum());
        let mut options = options(Mode::CreateIfBlank);
        adjust(&mut options);
        let rig = Self::open_with(disks, options);
        block_on(rig.store.create_bucket("bucket", PLAIN)).unwrap();
        rig
    }

    fn open(disks: &[Disk], mode: Mode) -> Self {
        Self::open_with(disks, options(mode))
    }

    fn open_with(disks: &[Disk], options: Options) -> Self {
        let (store, owner) = block_on(Store::open(disks, options)).unwrap();
        scheduler::spawn(owner.run());
        Self {
            local: data::local(&store, 8, 4),
            disks: store.devices(),
            store,
        }
    }

    fn close(self) -> Vec<Disk> {
        let disks = self.store.devices();
        block_on(self.local.close());
        self.store.close();
        scheduler::run_until_idle();
        disks
    }

    fn reopen(self) -> Self {
        Self::open(&self.close(), Mode::Existing)
    }

    fn bucket(&self) -> Bucket {
        self.store.snapshot().bucket("bucket").unwrap()
    }

    fn object(&self, key: &str) -> Option<Object> {
        self.store.snapshot().object(&self.bucket(), key)
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<(), Error> {
        let content = block_on(data::write(&self.local, bytes))?;
        block_on(self.store.put_object(&self.bucket(), key, PLAIN, content, None))
    }

    fn get(&self, key: &str) -> Result<Vec<u8>, Error> {
        let content = self.object(key).expect("the object is missing").content;
        block_on(data::read(&self.local, &content, 0..content.bytes()))
    }

    fn delete(&self, key: &str) {
        block_on(self.store.delete_object(&self.bucket(), key, None)).unwrap();
    }

    fn start_upload(&self, key: &str) -> Upload {
        block_on(self.store.create_upload(&self.bucket(), key, PLAIN)).unwrap()
    }

    fn put_part(&self, upload: &Upload, number: u16, bytes: &[u8]) -> Result<(), Error> {
        let content = block_on(data::write(&self.local, bytes))?;
        block_on(self.store.put_part(upload, number, PLAIN, content))
    }

    fn complete(&self, upload: &Upload) -> Result<(), Error> {
        let parts: Vec<_> = self.store.snapshot().parts(upload, 0).collect();
        block_on(self.store.complete_upload(upload, &parts, PLAIN, None))
    }

    fn address(&self, key: &str, block: u32) -> Address {
        self.object(key).unwrap().content.blob().allocation.address(block)
    }

    fn free_bytes(&self) -> u64 {
        scheduler::run_until_idle();
        self.store.status().free_bytes
    }
}
