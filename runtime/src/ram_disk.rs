//! The smallest [`Device`]: for tests, and for programs that serve memory without SPDK.
#![expect(unsafe_code)]

use std::sync::{Arc, Mutex};

use crate::buffer::{OutOfMemory, Region};
use crate::device::{Channel, Command, Device, DeviceInfo, Durability, IoError, Memory, Operation};
use crate::platform::to_usize;

/// A device in a vector. Its operations complete inside `submit`, and its clones share the vector.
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

    /// Lets the caller read or change the disk's bytes, while no I/O runs.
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

/// The part of the disk that a read or a write names. It fails beyond the disk's end.
fn span_of(disk: &mut [u8], offset: u64, memory: Memory) -> Result<&mut [u8], IoError> {
    let rest = disk.get_mut(to_usize(offset)..).ok_or(IoError::Failed)?;
    rest.get_mut(..memory.bytes()).ok_or(IoError::Failed)
}

impl Channel for RamDisk {
    fn submit<O: Operation>(&self, operation: Box<O>) {
        let command = operation.command();
        let result = self.with_contents(|disk| {
            match command {
                Command::Read { offset, memory } => {
                    let span = span_of(disk, offset, memory)?;
                    // SAFETY: the operation is completed only below.
                    unsafe { memory.fill_from(span) };
                }
                Command::Write { offset, memory } => {
                    let span = span_of(disk, offset, memory)?;
                    // SAFETY: the operation is completed only below.
                    unsafe { memory.copy_to(span) };
                }
                Command::Flush | Command::Unmap { .. } | Command::Provision { .. } => {}
            }
            Ok(())
        });
        operation.complete(result);
    }
}
