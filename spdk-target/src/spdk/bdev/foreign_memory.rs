//! Whether a bdev may be given a client's memory, or needs a copy in SPDK's own.
#![expect(unsafe_code)]

use kantele_runtime::{Memory, Reach};
use spdk_sys as sys;

/// Which memory of a client a bdev may be given.
#[derive(Clone, Copy, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ForeignMemory {
    /// Any memory. The bdev copies with the processor or through the kernel, and a fault fails one I/O.
    Any,
    /// Only memory that cannot shrink, since a fault would fail all I/O on the bdev's connection.
    Sealed,
    /// Only what the IOMMU has mapped, since the bdev hands addresses to hardware.
    Registered,
    /// No memory: all I/O is copied.
    None,
}

/// A span that is open to DMA until this value is dropped.
struct Registration {
    /// An address, since a pointer would keep the registration on one thread.
    start: usize,
    bytes: usize,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.start);
        // SAFETY: this very span was registered, and I/O on it holds the registration.
        unsafe { sys::kantele_memory_unregister(start, self.bytes) };
    }
}

impl ForeignMemory {
    /// The field in which an object bdev's description declares this.
    pub const FIELD: &str = "direct_client_memory";

    /// The memory that suits two bdevs at once.
    pub fn and(self, other: Self) -> Self {
        if self == other { self } else { Self::None }
    }

    /// How much of a client's memory the bdev can use directly. It registers the memory if the bdev needs that.
    ///
    /// # Safety
    /// The memory stays mapped until the result has been dropped.
    pub unsafe fn reach(self, memory: Memory, cannot_shrink: bool) -> Reach {
        match self {
            Self::Any => Reach {
                bytes: memory.bytes(),
                registration: None,
                kernel_pins: true,
            },
            Self::Sealed if cannot_shrink => Reach {
                bytes: memory.bytes(),
                registration: None,
                kernel_pins: false,
            },
            // SAFETY: the caller's promise is the same.
            Self::Registered => unsafe { register(memory) },
            Self::Sealed | Self::None => Reach::default(),
        }
    }
}

/// # Safety
/// The memory stays mapped until the result has been dropped.
unsafe fn register(memory: Memory) -> Reach {
    // SAFETY: the memory is mapped, and the kernel pins its pages.
    let bytes = unsafe { sys::kantele_memory_register(memory.start().cast(), memory.bytes()) };
    if bytes == 0 {
        return Reach::default();
    }
    let start = memory.start().expose_provenance();
    Reach {
        bytes,
        registration: Some(Box::new(Registration { start, bytes })),
        kernel_pins: false,
    }
}
