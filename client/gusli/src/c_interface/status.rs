//! Errors as C sees them: a negative errno value, and a text for the calling thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use crate::error::Error;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The text of this thread's last failure. It is valid until the thread's next failure.
pub fn last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|text| text.as_ptr())
}

/// Zero for a success, and otherwise what [`report`] returns.
pub fn status_of(result: Result<(), Error>) -> c_int {
    match result {
        Ok(()) => 0,
        Err(error) => report(&error),
    }
}

/// Keeps an error's text as this thread's last failure, and returns its negative errno value.
pub fn report(error: &Error) -> c_int {
    let text = error.to_string().replace('\0', "");
    LAST_ERROR.set(CString::new(text).expect("the text has no NUL left"));
    let errno = match error {
        Error::Config { .. } | Error::BadRange => libc::EINVAL,
        Error::System { cause, .. } => cause.raw_os_error().unwrap_or(libc::EIO),
        Error::Refused => libc::ECONNREFUSED,
        Error::Disconnected | Error::DeviceChanged => libc::ENOTCONN,
        Error::BufferRefused | Error::NotPermitted => libc::EPERM,
        Error::Unsupported(_) => libc::ENOTSUP,
        Error::DeviceFault => libc::EIO,
        Error::Throttled => libc::EAGAIN,
        Error::TimedOut => libc::ETIMEDOUT,
        Error::Cancelled => libc::ECANCELED,
    };
    -errno
}

/// The error for an argument that only C can get wrong. Its text is "cannot `action`".
pub fn invalid(action: &str) -> Error {
    Error::System {
        action: action.into(),
        cause: std::io::Error::from_raw_os_error(libc::EINVAL),
    }
}
