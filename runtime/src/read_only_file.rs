//! A [`Device`] for tools that look at a file or a block device without SPDK.
#![expect(unsafe_code)]

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::OFlags;

use crate::buffer::{OutOfMemory, Region};
use crate::device::{Channel, Command, Device, DeviceInfo, Durability, IoError, Memory, Operation};

const BLOCK_BYTES: u32 = 512;

/// A file that is open for reading alone. Its reads block, and complete inside `submit`. All other operations fail.
#[derive(Clone)]
pub struct ReadOnlyFile {
    info: Arc<DeviceInfo>,
    file: Arc<File>,
}

impl ReadOnlyFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Without the flag, opening a pipe would wait for its writer.
        let without_waiting = OFlags::NONBLOCK.bits().cast_signed();
        let mut file = File::options().read(true).custom_flags(without_waiting).open(path)?;
        if file.metadata()?.is_dir() {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let info = DeviceInfo {
            name: path.display().to_string(),
            block_bytes: BLOCK_BYTES,
            // A block device's metadata has no size.
            blocks: file.seek(SeekFrom::End(0))? / u64::from(BLOCK_BYTES),
            memory_alignment: 1,
            takes_any_memory: true,
            durability: Durability::Flushed,
        };
        Ok(Self {
            info: Arc::new(info),
            file: Arc::new(file),
        })
    }

    fn read(&self, offset: u64, memory: Memory) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; memory.bytes()];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }
}

impl Device for ReadOnlyFile {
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

impl Channel for ReadOnlyFile {
    fn submit<O: Operation>(&self, operation: Box<O>) {
        let mut result = Err(IoError::Failed);
        if let Command::Read { offset, memory } = operation.command()
            && let Ok(bytes) = self.read(offset, memory)
        {
            // SAFETY: the operation is completed only below.
            unsafe { memory.fill_from(&bytes) };
            result = Ok(());
        }
        operation.complete(result);
    }
}
