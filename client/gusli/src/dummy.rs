//! Devices for an application's own tests.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use crate::backend::Backend;
use crate::error::Error;
use crate::info::DeviceInfo;
use crate::request_table::RequestTable;
use crate::wakeup::wait_readable;

pub enum DummyBackend {
    /// Every request fails.
    Failing,
    /// No request starts.
    Stuck,
}

impl DummyBackend {
    /// Opens a device that takes any range.
    pub fn open(self, name: &str) -> (Box<dyn Backend>, DeviceInfo) {
        let info = DeviceInfo {
            name: name.into(),
            block_bytes: 1,
            bytes: u64::MAX,
            is_stock: false,
        };
        (Box::new(self), info)
    }
}

impl Backend for DummyBackend {
    fn start(&mut self, requests: &mut RequestTable) {
        match self {
            Self::Failing => requests.fail_queued(|| Error::DeviceFault),
            Self::Stuck => {}
        }
    }

    fn reap(&mut self, _: &mut RequestTable, _: Instant) {}

    fn sleep(&mut self, _: &RequestTable, wake: Option<BorrowedFd<'_>>, limit: Duration) {
        wait_readable([wake, None], limit);
    }
}
