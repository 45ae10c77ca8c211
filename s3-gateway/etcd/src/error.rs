//! Why etcd has not done what it was asked.

/// The reason, with the URL of each member that was tried. A write that gets this error may have happened.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

/// What went wrong, without gRPC's wrapping.
pub fn cause_of(error: &etcd_client::Error) -> String {
    match error {
        etcd_client::Error::GRpcStatus(status) => match std::error::Error::source(status) {
            Some(source) => innermost(source),
            None => status.message().into(),
        },
        etcd_client::Error::TransportError(error) => innermost(error),
        other => other.to_string(),
    }
}

fn innermost(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
