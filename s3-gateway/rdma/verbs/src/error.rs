//! What can go wrong with a NIC, and how the library's results become errors.

use std::io;
use std::ptr::NonNull;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{file} {problem}; RDMA needs rdma-core")]
    NoLibrary { file: &'static str, problem: &'static str },
    #[error("there is no RDMA device {wanted:?}; this machine has {present:?}")]
    NoDevice { wanted: String, present: Vec<String> },
    #[error("RDMA device {0:?} has no such port, or none that is active")]
    NoPort(String),
    #[error("RDMA device {device:?} has no GID of index {index}")]
    NoGidIndex { device: String, index: u8 },
    #[error("RDMA device {0:?} has no GID of the index that was given, or none of the peer's address family")]
    NoGid(String),
    #[error("the {setting} is {value}, and RDMA device {device:?} takes at most {max}")]
    BadSetting {
        device: String,
        setting: &'static str,
        value: u16,
        max: u16,
    },
    #[error("RDMA device {0:?} has vanished")]
    Vanished(String),
    #[error("RDMA device {0:?} cannot do DC, which needs a ConnectX NIC")]
    NoDc(String),
    #[error("could not register {} KiB for RDMA: {cause}; is the memlock limit (ulimit -l) high enough?", .bytes / 1024)]
    Register { bytes: usize, cause: io::Error },
    #[error("{call} failed: {cause}")]
    Call { call: &'static str, cause: io::Error },
    #[error("could not connect to the client: {event} (status {status})")]
    Connect { event: String, status: i32 },
    #[error(
        "retry exceeded: the client has gone or cannot be reached, or its MTU, partition or DC key is not the target's"
    )]
    NoAnswer,
    #[error("the transfer failed: {0}")]
    Completion(String),
}

impl Error {
    /// Makes the error of a named call from its cause, for `map_err`.
    pub fn of_call<E: Into<io::Error>>(call: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::Call {
            call,
            cause: cause.into(),
        }
    }
}

/// Checks the result of a call that returns 0, or an error number, or -1 with `errno` set.
#[inline]
pub(crate) fn check(call: &'static str, result: i32) -> Result<(), Error> {
    let cause = match result {
        0 => return Ok(()),
        -1 => io::Error::last_os_error(),
        number => io::Error::from_raw_os_error(number.abs()),
    };
    Err(Error::Call { call, cause })
}

/// Checks the result of a call that returns a new object, or null with `errno` set.
pub(crate) fn created<T>(call: &'static str, object: *mut T) -> Result<NonNull<T>, Error> {
    NonNull::new(object).ok_or_else(|| Error::Call {
        call,
        cause: io::Error::last_os_error(),
    })
}
