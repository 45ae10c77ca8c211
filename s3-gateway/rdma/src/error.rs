use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not installed; RDMA needs rdma-core")]
    NoLibrary(&'static str),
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
    #[error("there is no way to the client's RDMA address: {0}")]
    Unreachable(String),
    #[error(
        "retry exceeded: the client has gone or cannot be reached, or its MTU, partition or DC key is not the target's"
    )]
    NoAnswer,
    #[error("the transfer failed: {0}")]
    Completion(String),
    #[error("a read of {wanted} bytes ended after {got}")]
    Short { wanted: usize, got: usize },
    #[error("the window is not inside the shared memory")]
    OutsideGrant,
    #[error("the shared memory has been taken back")]
    Revoked,
    #[error("the peer did not answer in time")]
    TimedOut,
    #[error(transparent)]
    Stranded(#[from] kantele_runtime::Stranded),
}

impl From<kantele_runtime::TimedOut> for Error {
    fn from(_: kantele_runtime::TimedOut) -> Self {
        Self::TimedOut
    }
}
