//! A device on a sparse file. It leaves out writes of zeros to holes, so that objects of zeros take no room.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::{
    Channel, Command, Device, DeviceInfo, Durability, IoError, Operation, OutOfMemory, Region, spawn, yield_now,
};
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

use crate::clock;

const BLOCK_BYTES: u32 = 4096;

thread_local! {
    /// The bytes of all writes that were not zeros. Objects are zeros, so these are the store's metadata.
    pub static METADATA_BYTES: Cell<u64> = const { Cell::new(0) };
    pub static FLUSHES: Cell<u64> = const { Cell::new(0) };
    /// Without a latency, each operation completes as it is submitted.
    pub static LATENCY: Cell<Option<Latency>> = const { Cell::new(None) };
}

/// How long operations take, however many are under way.
#[derive(Clone, Copy)]
pub struct Latency {
    pub write: Duration,
    pub flush: Duration,
}

#[derive(Clone)]
pub struct FileDisk {
    info: Arc<DeviceInfo>,
    file: Arc<File>,
}

impl FileDisk {
    pub fn open(path: &str) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let info = DeviceInfo {
            name: "file".into(),
            block_bytes: BLOCK_BYTES,
            blocks: file.metadata()?.len() / u64::from(BLOCK_BYTES),
            memory_alignment: 1,
            takes_any_memory: true,
            durability: Durability::Unproven("it ignores flushes"),
        };
        Ok(Self {
            info: Arc::new(info),
            file: Arc::new(file),
        })
    }

    /// Whether the file has no data in a range.
    fn is_hole(&self, offset: u64, bytes: usize) -> bool {
        match seek(&*self.file, SeekFrom::Data(offset)) {
            Ok(next_data) => next_data >= offset + bytes as u64,
            // This error says that no data follows.
            Err(error) => error == Errno::NXIO,
        }
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        // Unlike a search for the first other byte, this is vectorised.
        let is_zeros = bytes.iter().fold(0, |seen, byte| seen | byte) == 0;
        if !is_zeros {
            METADATA_BYTES.set(METADATA_BYTES.get() + bytes.len() as u64);
        }
        if is_zeros && self.is_hole(offset, bytes.len()) {
            return Ok(());
        }
        self.file.write_all_at(bytes, offset)
    }

    fn execute(&self, operation: &impl Operation) -> io::Result<()> {
        match operation.command() {
            Command::Read { offset, memory } => {
                // SAFETY: the operation has not completed, so the memory is valid and no other reference is in use.
                let target = unsafe { std::slice::from_raw_parts_mut(memory.start(), memory.bytes()) };
                self.file.read_exact_at(target, offset)
            }
            Command::Write { offset, memory } => {
                // SAFETY: as for a read.
                let source = unsafe { std::slice::from_raw_parts(memory.start(), memory.bytes()) };
                self.write(source, offset)
            }
            Command::Unmap { offset, bytes } => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                Ok(fallocate(&*self.file, punch, offset, bytes)?)
            }
            Command::Flush => {
                FLUSHES.set(FLUSHES.get() + 1);
                Ok(())
            }
            Command::Provision { .. } => Ok(()),
        }
    }
}

impl Device for FileDisk {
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

impl Channel for FileDisk {
    fn submit<O: Operation>(&self, operation: Box<O>) {
        let result = clock::as_device(|| self.execute(&*operation));
        let result = result.map_err(|_| IoError::Failed);
        let delay = match (LATENCY.get(), operation.command()) {
            (Some(latency), Command::Write { .. }) => latency.write,
            (Some(latency), Command::Flush) => latency.flush,
            _ => return operation.complete(result),
        };
        let due = Instant::now() + delay;
        let completion = async move {
            // Timers are too coarse for a write's latency.
            while Instant::now() < due {
                yield_now().await;
            }
            operation.complete(result);
        };
        spawn(completion).detach();
    }
}
