//! Why a transfer fails, or does not begin.

use kantele_shm_server::WindowError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Verbs(#[from] kantele_verbs::Error),
    #[error("there is no way to the client's RDMA address: {0}")]
    Unreachable(String),
    #[error("a read of {wanted} bytes ended after {got}")]
    Short { wanted: usize, got: usize },
    #[error("the peer did not answer in time")]
    TimedOut,
    /// Unlike the other errors of shared memory, this one is a fault of the token.
    #[error("{}", WindowError::OutsideGrant)]
    OutsideGrant,
    #[error(transparent)]
    Shm(WindowError),
    #[error(transparent)]
    Stranded(#[from] kantele_runtime::Stranded),
}

impl Error {
    /// Whether the peer has said nothing, rather than something wrong.
    pub(crate) fn is_silence(&self) -> bool {
        matches!(self, Self::TimedOut | Self::Verbs(kantele_verbs::Error::NoAnswer))
    }
}

impl From<kantele_runtime::TimedOut> for Error {
    fn from(_: kantele_runtime::TimedOut) -> Self {
        Self::TimedOut
    }
}

impl From<WindowError> for Error {
    fn from(error: WindowError) -> Self {
        match error {
            WindowError::OutsideGrant => Self::OutsideGrant,
            other => Self::Shm(other),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("no RDMA device of this target serves that dialect and reaches the client")]
    NoDevice,
    #[error("the token names {0}, which is neither the HTTP peer's address nor in allowed_subnets")]
    ForeignAddress(String),
    #[error("the RDMA session or the shared memory does not exist, or is another client's")]
    NoSession,
    #[error("there are too many RDMA sessions")]
    TooManySessions,
    #[error(transparent)]
    UntouchedPages(WindowError),
    /// The other refusals decline the token, and this one fails the request.
    #[error(transparent)]
    Failed(#[from] Error),
}

impl Refusal {
    /// The refusal's name in headers and statistics.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NoDevice => "no_device",
            Self::ForeignAddress(_) => "foreign_address",
            Self::NoSession => "no_session",
            Self::TooManySessions => "too_many_sessions",
            Self::UntouchedPages(_) => "untouched_pages",
            Self::Failed(_) => "failed",
        }
    }
}
