//! The machine's RDMA devices, as the connection manager's library has opened them.

use std::ffi::CStr;
use std::ptr::NonNull;

use crate::error::Error;
use crate::sys::{self, cm};

/// A list keeps each of its contexts open. Once no list names a device that has vanished, the library closes that
/// device's context at the next scan, whatever has been made from it.
pub(crate) struct DeviceList {
    /// Null if the machine has no device.
    raw: *mut *mut sys::ibv_context,
    count: usize,
}

pub(crate) struct ListedDevice {
    pub name: String,
    /// Open for as long as the list lives.
    pub context: NonNull<sys::ibv_context>,
}

impl DeviceList {
    pub fn scan() -> Result<Self, Error> {
        sys::load_verbs()?;
        let library = sys::load_cm()?;
        let mut count = 0;
        // SAFETY: the output is a local.
        let raw = unsafe { (library.rdma_get_devices)(&raw mut count) };
        if raw.is_null() {
            count = 0;
        }
        let count = count.try_into().unwrap_or(0);
        Ok(Self { raw, count })
    }

    pub fn devices(&self) -> impl Iterator<Item = ListedDevice> {
        (0..self.count).filter_map(|index| {
            // SAFETY: the list holds `count` pointers.
            let context = NonNull::new(unsafe { *self.raw.add(index) })?;
            // SAFETY: the context is open, and has a device whose name ends in a zero byte.
            let name = unsafe { CStr::from_ptr((*context.as_ref().device).name.as_ptr()) };
            let name = name.to_string_lossy().into_owned();
            Some(ListedDevice { name, context })
        })
    }

    pub fn names(&self) -> Vec<String> {
        self.devices().map(|device| device.name).collect()
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: the list came from `rdma_get_devices`, and its contexts are not used again.
            unsafe { (cm().rdma_free_devices)(self.raw) };
        }
    }
}
