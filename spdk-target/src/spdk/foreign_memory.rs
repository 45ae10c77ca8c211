//! Whether a bdev may be given a client's memory, or needs a copy in SPDK's own.

use kantele_runtime::{Memory, Reach};
use spdk_sys as sys;

#[derive(Clone, Copy, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ForeignMemory {
    /// It copies with the processor or through the kernel, and a fault fails one I/O.
    Any,
    /// A fault would fail all I/O on its connection.
    Sealed,
    /// It hands addresses to hardware.
    Registered,
    None,
}

struct Registration {
    start: usize,
    bytes: usize,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: this very span was registered, and I/O on it holds the registration.
        unsafe { sys::kantele_memory_unregister(std::ptr::with_exposed_provenance_mut(self.start), self.bytes) };
    }
}

impl ForeignMemory {
    /// Where an object bdev's description has it.
    pub const FIELD: &str = "direct_client_memory";

    /// What suits both bdevs.
    pub fn and(self, other: Self) -> Self {
        if self == other { self } else { Self::None }
    }

    /// # Safety
    /// The memory stays mapped until the result has been dropped.
    pub unsafe fn reach(self, memory: Memory, cannot_shrink: bool) -> Reach {
        if self != Self::Registered {
            let is_direct = self == Self::Any || (self == Self::Sealed && cannot_shrink);
            let bytes = if is_direct { memory.bytes() } else { 0 };
            return Reach {
                bytes,
                registration: None,
                kernel_pins: self == Self::Any,
            };
        }
        // SAFETY: the memory is mapped, and the kernel pins its pages.
        let bytes = unsafe { sys::kantele_memory_register(memory.start().cast(), memory.bytes()) };
        let start = memory.start().expose_provenance();
        Reach {
            bytes,
            registration: (bytes > 0).then(|| Box::new(Registration { start, bytes }) as _),
            kernel_pins: false,
        }
    }
}
