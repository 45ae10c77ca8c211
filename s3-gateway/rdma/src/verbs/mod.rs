//! Owning wrappers of rdma-core's objects. Each holds on to what it was made from, so they are destroyed in order.
#![expect(unsafe_code)]

mod cm;
mod dc;
mod device;
mod device_list;
mod memory;
mod queue_pair;
mod route;
mod sys;

pub use cm::{Dialled, Listener};
pub use dc::{AddressHandle, DEFAULT_DC_KEY, DcAddress, DcInitiator, DcTarget};
pub use device::Device;
pub use memory::MemoryRegion;
pub use queue_pair::{Direction, QueuePair, Request};
pub use route::{Gid, PortState, Route};

use std::io;
use std::ptr::NonNull;

use crate::Error;

/// For calls that return an error number, or -1 and set `errno`.
fn check(call: &'static str, result: i32) -> Result<(), Error> {
    match result {
        0 => Ok(()),
        -1 => Err(Error::Call {
            call,
            cause: io::Error::last_os_error(),
        }),
        number => Err(Error::Call {
            call,
            cause: io::Error::from_raw_os_error(number.abs()),
        }),
    }
}

fn created<T>(call: &'static str, object: *mut T) -> Result<NonNull<T>, Error> {
    NonNull::new(object).ok_or_else(|| Error::Call {
        call,
        cause: io::Error::last_os_error(),
    })
}
