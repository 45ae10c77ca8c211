//! What a caller can say about any call.
#![expect(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use pyo3::prelude::*;

use crate::errors::Subject;
use crate::settings::duration_of;

pub struct Terms {
    pub timeout: Option<Duration>,
    /// It gets 8 bytes at the call's end. It is a duplicate, so the caller may close its own.
    pub notify: Option<OwnedFd>,
    /// Whether the submission waits for the call's end.
    pub blocks: bool,
}

impl FromPyObject<'_, '_> for Terms {
    type Error = PyErr;

    fn extract(triple: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = triple.py();
        let (seconds, notify, blocks): (Option<f64>, Option<i32>, bool) = triple.extract()?;
        let timeout = seconds.map(|seconds| duration_of("timeout", seconds)).transpose();
        Ok(Self {
            timeout: timeout.map_err(|error| Subject::default().exception(py, &error))?,
            notify: notify.map(duplicate).transpose()?,
            blocks,
        })
    }
}

fn duplicate(descriptor: i32) -> std::io::Result<OwnedFd> {
    // SAFETY: the call takes any number, and fails for one that is no open descriptor.
    match unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => Err(std::io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nobody else has it.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}
