//! The smallest [`Device`]: for tests, and for programs that serve memory without SPDK.
#![expect(unsafe_code)]

use std::sync::{Arc, Mutex};

use crate::{Channel, Command, Device, DeviceInfo, Durability, IoError, Operation, OutOfMemory, Region, to_usize};

#[derive(Clone)]
pub struct RamDisk {
    info: Arc<DeviceInfo>,
    bytes: Arc<Mutex<Vec<u8>>>,
}

impl RamDisk {
    pub fn new(name: &str, block_bytes: u32, contents: Vec<u8>) -> Self {
        let info = DeviceInfo {
            name: name.into(),
            block_bytes,
            blocks: contents.len() as u64 / u64::from(block_bytes),
            memory_alignment: 1,
            takes_any_memory: true,
            durability: Durability::Volatile,
        };
        Self {
            info: Arc::new(info),
            bytes: Arc::new(Mutex::new(contents)),
        }
    }

    pub fn with_contents<T>(&self, inspect: impl FnOnce(&mut [u8]) -> T) -> T {
        inspect(&mut self.bytes.lock().unwrap())
    }
}

impl Device for RamDisk {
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

impl Channel for RamDisk {
    fn submit<O: Operation>(&self, operation: Box<O>) {
        let command = operation.command();
        let done = self.with_contents(|bytes| {
            let (Command::Read { offset, memory } | Command::Write { offset, memory }) = command else {
                return Some(());
            };
            let span = bytes.get_mut(to_usize(offset)..)?.get_mut(..memory.bytes())?;
            // SAFETY: the operation is completed only below.
            unsafe {
                if matches!(command, Command::Read { .. }) {
                    memory.fill_from(span)
                } else {
                    memory.copy_to(span)
                }
            };
            Some(())
        });
        operation.complete(done.ok_or(IoError::Failed));
    }
}
