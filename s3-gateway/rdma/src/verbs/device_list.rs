//! The machine's RDMA devices, as the connection manager's library has opened them.

use std::ffi::CStr;
use std::ptr::NonNull;

use super::sys::{self, cm};
use crate::Error;

/// Keeps each of its contexts open. Once no list names a device that has vanished, the library closes its context at
/// the next scan, whatever has been made from it.
pub(super) struct DeviceList {
    /// Null if the machine has no device.
    raw: *mut *mut sys::ibv_context,
    count: usize,
}

impl DeviceList {
    pub fn scan() -> Result<Self, Error> {
        sys::load_verbs()?;
        let mut count = 0;
        // SAFETY: the output is a local.
        let raw = unsafe { sys::load_cm()?.rdma_get_devices(&raw mut count) };
        let count = if raw.is_null() {
            0
        } else {
            count.try_into().unwrap_or(0)
        };
        Ok(Self { raw, count })
    }

    /// Each device's name, and its context, which is open for as long as this list lives.
    pub fn entries(&self) -> impl Iterator<Item = (String, NonNull<sys::ibv_context>)> {
        (0..self.count).filter_map(|index| {
            // SAFETY: the list holds `count` open contexts, and each has a device with a name.
            unsafe {
                let context = NonNull::new(*self.raw.add(index))?;
                let name = CStr::from_ptr((*context.as_ref().device).name.as_ptr());
                Some((name.to_string_lossy().into_owned(), context))
            }
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: it came from `rdma_get_devices`, and its contexts are not used again.
            unsafe { cm().rdma_free_devices(self.raw) };
        }
    }
}
