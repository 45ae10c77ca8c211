//! Block devices. An operation is handed over whole, so whatever it owns outlives the DMA.
#![expect(unsafe_code)]

use crate::{OutOfMemory, Region};

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub name: String,
    pub block_bytes: u32,
    pub blocks: u64,
    /// Memory that is read or written must start at a multiple of this power of two.
    pub memory_alignment: usize,
    /// Whether I/O may use any mapped memory, and not only what [`Device::allocate`] returns or [`Device::reach`] allows.
    pub takes_any_memory: bool,
    pub durability: Durability,
}

impl DeviceInfo {
    pub fn bytes(&self) -> u64 {
        self.blocks.saturating_mul(self.block_bytes.into())
    }
}

/// What a completed flush means on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Every write that had completed survives a power cut.
    Flushed,
    /// It may not, for the reason given.
    Unproven(&'static str),
    /// The device is memory: nothing survives, and a flush is pointless.
    Volatile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IoError {
    #[error("the device reported an error")]
    Failed,
    #[error("the device refused the request: {}", std::io::Error::from_raw_os_error(*.0))]
    Refused(i32),
    #[error("the device is gone")]
    Gone,
}

/// A span of memory that a device may access. Others may share it, so it is only ever copied.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    start: *mut u8,
    len: usize,
}

impl Memory {
    /// # Safety
    /// The span stays readable and writable, with no Rust reference to it in use, for as long as this value is used.
    /// In a [`Command`] that is until its operation has completed.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    pub fn start(self) -> *mut u8 {
        self.start
    }

    pub fn bytes(self) -> usize {
        self.len
    }

    /// # Safety
    /// The operation that named this memory has not completed.
    pub unsafe fn fill_from(self, source: &[u8]) {
        assert_eq!(source.len(), self.len);
        // SAFETY: the span is still valid, and `source` cannot overlap it since no reference to the span is in use.
        unsafe { self.start.copy_from_nonoverlapping(source.as_ptr(), self.len) }
    }

    /// # Safety
    /// The operation that named this memory has not completed.
    pub unsafe fn copy_to(self, target: &mut [u8]) {
        assert_eq!(target.len(), self.len);
        // SAFETY: as in `fill_from`.
        unsafe { self.start.copy_to_nonoverlapping(target.as_mut_ptr(), self.len) }
    }
}

/// Offsets and lengths are in bytes, and are multiples of the block size.
#[derive(Clone, Copy, Debug)]
pub enum Command {
    Read {
        offset: u64,
        memory: Memory,
    },
    Write {
        offset: u64,
        memory: Memory,
    },
    /// Covers every write that completed before it was submitted, on any channel.
    Flush,
    /// The bytes are no longer needed. What they read as afterwards is up to the device.
    Unmap {
        offset: u64,
        bytes: u64,
    },
}

/// One I/O together with everything that it must keep alive. Callers can reuse the box, so that I/O allocates nothing.
///
/// # Safety
/// The memory in the command stays valid until the operation is completed or dropped.
pub unsafe trait Operation: 'static {
    fn command(&self) -> Command;

    /// Runs once, on the submitting thread, possibly before `submit` has returned.
    fn complete(self: Box<Self>, result: Result<(), IoError>);
}

/// One thread's way into a device.
pub trait Channel: 'static {
    fn submit<O: Operation>(&self, operation: Box<O>);
}

pub struct Reach {
    /// From the start of the memory.
    pub bytes: usize,
    /// Dropping it takes the memory from the device again, and can block.
    pub registration: Option<Box<dyn Send + Sync>>,
}

/// An open block device, shared between threads.
pub trait Device: Clone + Send + Sync + 'static {
    type Channel: Channel;

    fn info(&self) -> &DeviceInfo;

    /// Opens a channel for the calling thread.
    fn channel(&self) -> Result<Self::Channel, IoError>;

    /// Zeroed, page-aligned memory that every device of this type can use.
    fn allocate(bytes: usize) -> Result<Region, OutOfMemory>;

    /// How much of another process's memory I/O may use directly. This can block, and any thread may call it.
    ///
    /// # Safety
    /// The memory stays mapped until the result has been dropped.
    unsafe fn reach(&self, memory: Memory, _cannot_shrink: bool) -> Reach {
        Reach { bytes: if self.info().takes_any_memory { memory.bytes() } else { 0 }, registration: None }
    }
}
