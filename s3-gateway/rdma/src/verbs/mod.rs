//! Owning wrappers of rdma-core's objects. Each holds on to what it was made from, so they are destroyed in order.
#![expect(unsafe_code)]

mod cm;
mod dc;
mod device;
mod queue_pair;
mod sys;

pub use cm::{Dialled, Listener};
pub use dc::{DEFAULT_DC_KEY, DcAddress, DcTarget};
pub use device::{Device, Gid, MemoryRegion, Route};
pub use queue_pair::{Direction, QueuePair, Request};

use std::io;
use std::ptr::NonNull;

use crate::Error;

/// For calls that return an error number, or -1 and set `errno`.
fn check(call: &'static str, result: i32) -> Result<(), Error> {
    match result {
        0 => Ok(()),
        -1 => Err(Error::Call { call, cause: io::Error::last_os_error() }),
        number => Err(Error::Call { call, cause: io::Error::from_raw_os_error(number.abs()) }),
    }
}

fn created<T>(call: &'static str, object: *mut T) -> Result<NonNull<T>, Error> {
    NonNull::new(object).ok_or_else(|| Error::Call { call, cause: io::Error::last_os_error() })
}
