//! What can go wrong.

use std::io;

use gusli_wire::Failure;

/// Why a device could not be opened, or a request failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("line {line} of the Gusli config: {problem}")]
    Config { line: usize, problem: String },
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
    #[error(
        "the server closed the connection: it has no such export, or refuses the cookie or the user; its log says which"
    )]
    Refused,
    #[error("the server has been away for longer than the time allowed to reconnect")]
    Disconnected,
    #[error("the server came back with a device of another size")]
    DeviceChanged,
    #[error("the server refused the buffer; its log says why")]
    BufferRefused,
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("a range is empty, not aligned to blocks, or outside the device")]
    BadRange,
    #[error("the device is read-only, or the server cannot use the buffer")]
    NotPermitted,
    #[error("the device failed")]
    DeviceFault,
    #[error("too much is in flight")]
    Throttled,
    #[error("timed out")]
    TimedOut,
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    /// For `map_err`: turns the failure of a system call into an error that says "cannot `action`".
    pub(crate) fn system<E: Into<io::Error>>(action: impl ToString) -> impl FnOnce(E) -> Self {
        move |cause| Self::System {
            action: action.to_string(),
            cause: cause.into(),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Cancelled => Self::Cancelled,
            Failure::RetryLater => Self::Throttled,
            Failure::Permanent => Self::NotPermitted,
            Failure::BadParameters => Self::BadRange,
            Failure::Internal | Failure::DeviceFault => Self::DeviceFault,
        }
    }
}
