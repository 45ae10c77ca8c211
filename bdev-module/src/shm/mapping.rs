//! One mapping of a client's memory, and the device's access to it.
//!
//! Invariants:
//! - The device loses its access before the memory is unmapped, and the process's claims go back only after that.
//! - Both steps can block, so they run on the helper thread and never on a reactor.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use futures_channel::oneshot;
use gusli_wire::GuardedMemory;
use kantele_runtime::{Device, Helper, Memory, Reach};

use crate::budget::Claim;

/// A mapping as a session holds it: in an `Rc`, so that an I/O can keep it alive without an atomic operation.
pub type ClientMemory = Rc<Mapping>;

/// A client's ring or buffer, mapped into the server.
pub struct Mapping {
    /// How much of the memory's start the device can use directly.
    direct_bytes: Cell<usize>,
    /// Whether the kernel holds an I/O's pages until the I/O ends, so that they cannot be taken back earlier.
    pub kernel_pins: bool,
    /// Keeps the memory open to hardware, such as an IOMMU.
    registration: Cell<Option<Box<dyn Send + Sync>>>,
    guarded: ManuallyDrop<Arc<GuardedMemory>>,
    /// What the mapping costs of its process's budgets.
    claims: Vec<Claim>,
    helper: Helper,
}

impl Mapping {
    /// Opens memory to a device, as far as the device can use it. A ring has no device. This blocks.
    pub fn new<D: Device>(
        guarded: Arc<GuardedMemory>,
        cannot_shrink: bool,
        device: Option<D>,
        claims: Vec<Claim>,
        helper: Helper,
    ) -> Self {
        let shm = guarded.shm();
        let reach = match device {
            // SAFETY: the memory is unmapped only after the registration is dropped, and no reference points into it.
            Some(device) => unsafe { device.reach(Memory::new(shm.start(), shm.bytes()), cannot_shrink) },
            None => Reach::default(),
        };
        Self {
            direct_bytes: Cell::new(reach.bytes),
            kernel_pins: reach.kernel_pins,
            registration: Cell::new(reach.registration),
            guarded: ManuallyDrop::new(guarded),
            claims,
            helper,
        }
    }

    /// How much of the memory's start the device can use directly. I/O on the rest is bounced.
    #[inline]
    pub fn direct_bytes(&self) -> usize {
        self.direct_bytes.get()
    }

    /// Takes the memory from any hardware that has it, for good. The receiver is cancelled once that has been done.
    pub fn unregister(&self) -> oneshot::Receiver<()> {
        let (until_done, unregistered) = oneshot::channel();
        if let Some(registration) = self.registration.take() {
            self.direct_bytes.set(0);
            self.helper.detach(move || {
                drop(registration);
                drop(until_done);
            });
        }
        unregistered
    }
}

impl Deref for Mapping {
    type Target = GuardedMemory;

    #[inline]
    fn deref(&self) -> &GuardedMemory {
        &self.guarded
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let registration = self.registration.take();
        // The helper gets this very handle. With a clone, the one left here could be the last, and unmap gigabytes.
        // SAFETY: the field is not used again.
        let guarded = unsafe { ManuallyDrop::take(&mut self.guarded) };
        let claims = std::mem::take(&mut self.claims);
        self.helper.detach(move || {
            drop(registration);
            drop(guarded);
            drop(claims);
        });
    }
}
