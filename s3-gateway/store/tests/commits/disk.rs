//! A disk in RAM that can hold its writes back.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kantele_runtime::{Channel, Command, Device, DeviceInfo, IoError, Operation, OutOfMemory, RamDisk, Region};

/// A write that is held back.
struct HeldWrite {
    disk_name: String,
    submit: Box<dyn FnOnce()>,
}

thread_local! {
    static HELD: RefCell<Vec<HeldWrite>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
pub struct Disk {
    ram: RamDisk,
    /// Writes of at least this size are held back.
    held_from_bytes: Arc<AtomicUsize>,
}

impl Disk {
    pub fn new(name: &str, mebibytes: usize) -> Self {
        Self {
            ram: RamDisk::new(name, 4096, vec![0; mebibytes << 20]),
            held_from_bytes: Arc::new(AtomicUsize::new(usize::MAX)),
        }
    }

    pub fn hold_writes_from(&self, bytes: usize) {
        self.held_from_bytes.store(bytes, Ordering::Relaxed);
    }

    pub fn holds_a_write(&self) -> bool {
        HELD.with_borrow(|held| held.iter().any(|write| write.disk_name == self.info().name))
    }

    /// Lets the writes go that are held back, and holds no further ones.
    pub fn release_writes(&self) {
        self.hold_writes_from(usize::MAX);
        for write in HELD.take() {
            if write.disk_name == self.info().name {
                (write.submit)();
            } else {
                HELD.with_borrow_mut(|held| held.push(write));
            }
        }
    }
}

impl Device for Disk {
    type Channel = Self;

    fn info(&self) -> &DeviceInfo {
        self.ram.info()
    }

    fn channel(&self) -> Result<Self, IoError> {
        Ok(self.clone())
    }

    fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
        Region::heap(bytes)
    }
}

impl Channel for Disk {
    fn submit<O: Operation>(&self, operation: Box<O>) {
        match operation.command() {
            Command::Write { memory, .. } if memory.bytes() >= self.held_from_bytes.load(Ordering::Relaxed) => {
                let ram = self.ram.clone();
                let write = HeldWrite {
                    disk_name: self.info().name.clone(),
                    submit: Box::new(move || ram.submit(operation)),
                };
                HELD.with_borrow_mut(|held| held.push(write));
            }
            _ => self.ram.submit(operation),
        }
    }
}
