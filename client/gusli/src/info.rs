//! What is known of a device once it is open.

use crate::region::Backing;

/// A device's name and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// A server's name for the device, or the path of a local device.
    pub name: String,
    /// Offsets and lengths are multiples of this.
    pub block_bytes: u32,
    /// The device's size when it was opened.
    pub bytes: u64,
    /// Whether the device is served in stock Gusli, which has no flush and no unmap.
    pub is_stock: bool,
}

impl DeviceInfo {
    /// The kind of memory that the device uses best.
    pub(crate) fn backing(&self) -> Backing {
        if self.is_stock { Backing::Named } else { Backing::Sealed }
    }
}
