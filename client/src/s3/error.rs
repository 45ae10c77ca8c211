//! The ways in which a call of the S3 client fails.

use std::io;

/// Why a call of the S3 client has failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or an argument is wrong.
    #[error("{0}")]
    Config(String),
    /// The server has refused the request, with this HTTP status and S3 error code.
    #[error("the server answered {status} {code}{}", after_colon(.message))]
    Service { status: u16, code: String, message: String },
    /// The server could not be reached, or its answer broke off. It may have acted on the request.
    #[error("no answer from {endpoint}: {cause}")]
    Unanswered { endpoint: String, cause: String },
    /// The server's answer breaks the rules of S3 or of the transport.
    #[error("the server's answer makes no sense: {0}")]
    Protocol(&'static str),
    /// The chosen transport cannot move the payload, and falling back to HTTP is forbidden.
    #[error("the payload cannot bypass HTTP: {0}")]
    Declined(String),
    /// This machine's RDMA device or library has failed.
    #[error("{0}")]
    Rdma(String),
    /// CUDA has failed, or there is no such GPU.
    #[error("{0}")]
    Gpu(String),
    /// A range reaches beyond its memory, or ends before it starts.
    #[error("the range is not inside the memory")]
    BadRange,
    /// The file behind a pool has become shorter than the pool.
    #[error("the pool's file has shrunk")]
    PoolShrunk,
    /// The call has been [cancelled](super::Pending::cancel). The server may have acted on its requests.
    #[error("the call has been cancelled")]
    Cancelled,
    /// The call is past [its deadline](super::CallQueue::submit). The server may have acted on its requests.
    #[error("the call has not finished in time")]
    TimedOut,
    /// A system call has failed.
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
}

/// A server's message on one line. An answer to HEAD has none.
fn after_colon(message: &str) -> String {
    match message {
        "" => String::new(),
        _ => format!(": {}", message.replace(char::is_control, " ")),
    }
}

impl Error {
    /// For `map_err`: makes an [`Error::System`] that names what was being done.
    pub(super) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }

    pub(super) fn rdma(cause: kantele_verbs::Error) -> Self {
        Self::Rdma(cause.to_string())
    }

    /// Whether the failed request may succeed if it is sent again.
    pub(super) fn is_transient(&self) -> bool {
        self.leaves_request_running() || self.has_status(500)
    }

    /// Whether the server may still act on the failed request. 502 to 504 can be a proxy's answers, which say
    /// nothing of what the server behind the proxy is doing.
    pub(super) fn leaves_request_running(&self) -> bool {
        match self {
            Self::Unanswered { .. } => true,
            Self::Service { status, .. } => (502..=504).contains(status),
            _ => false,
        }
    }

    /// Whether a target has itself said that it cannot serve the request now. It is then done with the request's tokens.
    pub(super) fn is_targets_own_503(&self) -> bool {
        matches!(self, Self::Service { status: 503, code, .. } if code == "ServiceUnavailable")
    }

    /// Whether a cluster may serve the request soon, by another of its targets or after a failover.
    pub(super) fn may_pass_in_cluster(&self) -> bool {
        const WRONG_SHARD: u16 = 421;
        self.leaves_request_running() || self.has_status(WRONG_SHARD)
    }

    /// Whether the server says that no object has the key. An answer to HEAD has no code, and may mean the bucket.
    pub fn is_missing_key(&self) -> bool {
        matches!(self, Self::Service { status: 404, code, .. } if code != "NoSuchBucket")
    }

    /// Whether a request about another key of the bucket might have succeeded.
    #[doc(hidden)]
    pub fn is_of_one_key(&self) -> bool {
        match self {
            Self::Service { code, .. } => {
                let is_of_all =
                    ["NoSuchBucket", "InvalidAccessKeyId", "SignatureDoesNotMatch"].contains(&code.as_str());
                !is_of_all && !self.leaves_request_running()
            }
            Self::Config(_) | Self::Protocol(_) | Self::BadRange => true,
            _ => false,
        }
    }

    /// Whether the server has refused the request with this HTTP status.
    pub(super) fn has_status(&self, wanted: u16) -> bool {
        matches!(self, Self::Service { status, .. } if *status == wanted)
    }
}
