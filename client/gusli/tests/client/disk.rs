//! A disk in memory that a test can hold up, or make fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use kantele_runtime::{
    Channel, Command, DeviceInfo, Durability, IoError, Operation, OutOfMemory, RamDisk, Region, sleep, spawn,
};

pub const BLOCK: usize = 512;

/// A gate at which operations of one kind wait while it is closed.
#[derive(Default)]
pub struct Gate {
    is_closed: AtomicBool,
    arrived: AtomicUsize,
    fails: AtomicBool,
}

impl Gate {
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    pub fn open(&self) {
        self.is_closed.store(false, SeqCst);
    }

    /// Makes every operation that passes the gate from now on fail.
    pub fn fail(&self) {
        self.fails.store(true, SeqCst);
    }

    /// How many operations have ever come to the gate.
    pub fn arrived(&self) -> usize {
        self.arrived.load(SeqCst)
    }
}

/// How the server moves data to and from a disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Direct,
    Bounced,
}

#[derive(Clone)]
pub struct Disk {
    pub ram: RamDisk,
    /// For reads, writes and unmaps.
    pub data: Arc<Gate>,
    pub flushes: Arc<Gate>,
    info: DeviceInfo,
}

impl Disk {
    pub fn new(bytes: usize, route: Route) -> Self {
        let ram = RamDisk::new("disk", BLOCK.try_into().unwrap(), vec![0; bytes]);
        let info = kantele_runtime::Device::info(&ram).clone();
        let info = DeviceInfo {
            durability: Durability::Flushed,
            takes_any_memory: route == Route::Direct,
            ..info
        };
        Self {
            ram,
            data: Arc::default(),
            flushes: Arc::default(),
            info,
        }
    }

    pub fn block(&self, index: usize) -> Vec<u8> {
        self.ram.with_contents(|bytes| bytes[index * BLOCK..][..BLOCK].to_vec())
    }
}

impl kantele_runtime::Device for Disk {
    type Channel = Self;

    fn info(&self) -> &DeviceInfo {
        &self.info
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
        let gate = match operation.command() {
            Command::Flush => self.flushes.clone(),
            _ => self.data.clone(),
        };
        let ram = self.ram.clone();
        gate.arrived.fetch_add(1, SeqCst);
        let run = async move {
            while gate.is_closed.load(SeqCst) {
                sleep(Duration::from_millis(1)).await;
            }
            if gate.fails.load(SeqCst) {
                operation.complete(Err(IoError::Failed))
            } else {
                ram.submit(operation)
            }
        };
        spawn(run).detach();
    }
}
