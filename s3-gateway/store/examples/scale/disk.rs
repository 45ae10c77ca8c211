//! A device on a sparse file. It leaves out writes of zeros to holes, so that objects of zeros take no room.
#![expect(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use kantele_runtime::{Channel, Command, Device, DeviceInfo, Durability, IoError, Operation, OutOfMemory, Region};

#[derive(Clone)]
pub struct FileDisk(Arc<(DeviceInfo, File)>);

impl FileDisk {
    pub fn new(file: File) -> std::io::Result<Self> {
        let info = DeviceInfo {
            name: "file".into(),
            block_bytes: 4096,
            blocks: file.metadata()?.len() / 4096,
            memory_alignment: 1,
            takes_any_memory: true,
            durability: Durability::Unproven("it ignores flushes"),
        };
        Ok(Self(Arc::new((info, file))))
    }

    fn write(&self, bytes: &[u8], offset: u64) -> std::io::Result<()> {
        let is_zeros = |bytes: &[u8]| bytes.iter().fold(0, |seen, byte| seen | byte) == 0;
        let in_hole = || {
            let next_data = rustix::fs::seek(&self.0.1, rustix::fs::SeekFrom::Data(offset));
            next_data.is_ok_and(|data| data >= offset + bytes.len() as u64) || next_data == Err(rustix::io::Errno::NXIO)
        };
        if is_zeros(bytes) && in_hole() {
            Ok(())
        } else {
            self.0.1.write_all_at(bytes, offset)
        }
    }
}

impl Device for FileDisk {
    type Channel = Self;

    fn info(&self) -> &DeviceInfo {
        &self.0.0
    }

    fn channel(&self) -> Result<Self, IoError> {
        Ok(self.clone())
    }

    fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
        Region::heap(bytes)
    }
}

impl Channel for FileDisk {
    fn submit<O: Operation>(&self, operation: Box<O>) {
        let result = crate::clock::uncounted(|| match operation.command() {
            Command::Read { offset, memory } => {
                // SAFETY: the operation has not completed, so the memory is valid and no other reference is in use.
                self.0.1.read_exact_at(
                    unsafe { std::slice::from_raw_parts_mut(memory.start(), memory.bytes()) },
                    offset,
                )
            }
            Command::Write { offset, memory } => {
                // SAFETY: as for a read.
                self.write(
                    unsafe { std::slice::from_raw_parts(memory.start(), memory.bytes()) },
                    offset,
                )
            }
            _ => Ok(()),
        });
        operation.complete(result.map_err(|_| IoError::Failed));
    }
}
