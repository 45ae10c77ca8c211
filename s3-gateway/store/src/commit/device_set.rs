//! The devices that have to be flushed.

use crate::format::Extent;
use crate::limits::DEVICES_MAX;

/// Some of a store's devices, with a bit for each.
#[derive(Clone, Copy, Default)]
pub struct DeviceSet(u64);

const _: () = assert!(DEVICES_MAX <= u64::BITS as usize);

impl DeviceSet {
    /// Adds the device that an extent lies on.
    pub fn add_device_of(&mut self, extent: Extent) {
        debug_assert!(extent.start.device() < DEVICES_MAX);
        self.0 |= 1 << extent.start.device();
    }

    pub fn add_all(&mut self, others: Self) {
        self.0 |= others.0;
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The devices' indexes, in ascending order.
    pub fn iter(self) -> impl Iterator<Item = usize> {
        let end = (u64::BITS - self.0.leading_zeros()) as usize;
        (0..end).filter(move |device| self.0 & (1 << device) != 0)
    }
}
