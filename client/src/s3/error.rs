use std::io;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{0}")]
    Config(String),
    #[error("the server answered {status} {code}: {}", .message.replace(char::is_control, " "))]
    Service { status: u16, code: String, message: String },
    #[error("no answer from {endpoint}: {cause}")]
    Unanswered { endpoint: String, cause: String },
    #[error("the server's answer makes no sense: {0}")]
    Protocol(&'static str),
    /// And falling back to HTTP is forbidden.
    #[error("the payload cannot bypass HTTP: {0}")]
    Declined(String),
    #[error("{0}")]
    Rdma(String),
    #[error("{0}")]
    Gpu(String),
    #[error("the range is not inside the memory")]
    BadRange,
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
}

impl Error {
    pub(super) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }

    pub(super) fn rdma(cause: kantele_rdma::Error) -> Self {
        Self::Rdma(cause.to_string())
    }

    /// Whether the same request may succeed if it is sent again.
    pub(super) fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unanswered { .. }
                | Self::Service {
                    status: 500 | 502..=504,
                    ..
                }
        )
    }
}
