//! Block devices. An operation is handed over whole, so whatever it owns outlives the DMA.
#![expect(unsafe_code)]

use crate::buffer::{OutOfMemory, Region};

/// The facts about a device that stay the same while it is open.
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
    /// The size of the device.
    pub fn bytes(&self) -> u64 {
        self.blocks.saturating_mul(self.block_bytes.into())
    }
}

/// What a completed flush means on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Every write that had completed survives a power cut.
    Flushed,
    /// A completed write may be lost in a power cut, for the reason given.
    Unproven(&'static str),
    /// The device is memory: nothing survives, and a flush is pointless.
    Volatile,
}

/// Why an operation on a device has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IoError {
    #[error("the device reported an error")]
    Failed,
    /// The operation was never started. The number is an `errno`.
    #[error("the device refused the request: {}", std::io::Error::from_raw_os_error(*.0))]
    Refused(i32),
    #[error("the device is gone")]
    Gone,
    #[error("the device does not answer")]
    TimedOut,
    #[error("the host's file system is full")]
    NoSpace,
    #[error("its file has been removed or cut short")]
    FileLost,
    #[error("another host has reserved it")]
    Reserved,
}

/// A step in holding storage that can shut other hosts out. Every owner of one store uses the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserve {
    /// Gets permission to write, beside the hosts that have that permission already.
    Join,
    /// Shuts out every other host with this key, and every host that has not joined.
    Seize,
    /// Fails with [`IoError::Reserved`] unless this host still holds the reservation.
    Confirm,
    /// Gives up this host's permission to write.
    Leave,
}

/// How far a device keeps a former owner's writes out, from the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fencing {
    /// The device has no reservations.
    None,
    /// The device forgets its reservation when it restarts.
    UntilItRestarts,
    /// The reservation survives a restart of the device.
    Lasting,
}

/// A span of memory that a device may access. Another process may share the span, so its bytes are only ever copied.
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

    /// Overwrites the whole span with `source`, which has the same length.
    ///
    /// # Safety
    /// The operation that named this memory has not completed.
    pub unsafe fn fill_from(self, source: &[u8]) {
        assert_eq!(source.len(), self.len);
        // SAFETY: the span is still valid, and `source` cannot overlap it since no reference to the span is in use.
        unsafe { self.start.copy_from_nonoverlapping(source.as_ptr(), self.len) }
    }

    /// Copies the whole span to `target`, which has the same length.
    ///
    /// # Safety
    /// The operation that named this memory has not completed.
    pub unsafe fn copy_to(self, target: &mut [u8]) {
        assert_eq!(target.len(), self.len);
        // SAFETY: as in `fill_from`.
        unsafe { self.start.copy_to_nonoverlapping(target.as_mut_ptr(), self.len) }
    }
}

/// What an operation asks of a device. Offsets and lengths are in bytes, and are multiples of the block size.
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
    /// Makes sure that later writes to these bytes do not fail with [`IoError::NoSpace`]. It changes none of them.
    Provision {
        offset: u64,
        bytes: u64,
    },
}

/// One I/O together with everything that it must keep alive. Callers can reuse the box, so that I/O allocates nothing.
///
/// # Safety
/// The memory in the command stays valid until the operation is completed or dropped.
pub unsafe trait Operation: 'static {
    /// What the device is to do. A channel may ask more than once.
    fn command(&self) -> Command;

    /// Ends the operation. It runs once, on the submitting thread, possibly before `submit` has returned.
    fn complete(self: Box<Self>, result: Result<(), IoError>);

    /// Tells the operation, at most once, that the device is past its deadline. Whoever waits should be told, but the
    /// device still has the memory, and `complete` may follow at any time. This method must not submit anything.
    ///
    /// A channel gives up all its operations together, and takes no other until each of them has completed.
    fn give_up(&self) {}

    /// Whether the memory has been taken away under the operation, so that its failure is not the device's fault.
    fn has_lost_memory(&self) -> bool {
        false
    }
}

/// One thread's way into a device.
pub trait Channel: 'static {
    /// Starts an operation. Every outcome, even a refusal, arrives through [`Operation::complete`].
    fn submit<O: Operation>(&self, operation: Box<O>);

    /// A hint that an operation at this offset comes soon. The offset need not have been checked.
    #[inline]
    fn expect(&self, _offset: u64) {}
}

/// How much of another process's memory a device can use without a copy.
#[derive(Default)]
pub struct Reach {
    /// The length of the usable part, which begins at the start of the memory.
    pub bytes: usize,
    /// Dropping the registration takes the memory from the device again, and can block.
    pub registration: Option<Box<dyn Send + Sync>>,
    /// Whether the kernel holds the pages of an I/O until it ends, so that nothing can take them back earlier.
    pub kernel_pins: bool,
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
        if !self.info().takes_any_memory {
            return Reach::default();
        }
        Reach {
            bytes: memory.bytes(),
            ..Reach::default()
        }
    }

    /// Whether another machine might be able to write to this device.
    fn is_shared(&self) -> bool {
        false
    }

    /// Reserves the storage under this device, if it has reservations. Only for the thread that opened the device.
    fn reserve(&self, _step: Reserve, _key: u64) -> impl Future<Output = Result<Fencing, IoError>> {
        async { Ok(Fencing::None) }
    }

    /// For a mirror, a way to read each leg that is in service. Only for the thread that opened the device.
    fn legs(&self) -> Result<Vec<Self>, IoError> {
        Ok(Vec::new())
    }

    /// The name of a mirror in this device that keeps no record of a leg's failure, and would take a stale leg back.
    fn forgetful_mirror(&self) -> Option<&str> {
        None
    }

    /// Whether the device is past its deadline. All new I/O then fails, until the device has completed the old.
    fn is_stalled(&self) -> bool {
        false
    }

    /// The name of a mirror in this device that is short of a leg just now. Only for the thread that opened the device.
    fn degraded_mirror(&self) -> Option<String> {
        None
    }
}
