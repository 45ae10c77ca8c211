//! Why a management call fails.

use std::net::SocketAddr;
use std::path::PathBuf;

use kantele_runtime::OutOfMemory;

use crate::cluster::{NoPlace, Unavailable};
use crate::http::{ListenError, TlsError};
use crate::protocol::auth::UserError;

/// The failure of a management call. Its message is what the operator reads.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a store is already open; close it first")]
    StoreOpen,
    #[error("no store is open")]
    NoStore,
    #[error("no store is open: {0}")]
    StoreOutage(String),
    #[error("the store will be opened anew when its bdevs work: {0}")]
    Remounting(String),
    #[error("there is no object {key:?} in a bucket {bucket:?}")]
    NoSuchObject { bucket: String, key: String },
    #[error("there is no bucket {0:?}; create it first, or give owner to have it created for that user")]
    NoSuchBucket(String),
    #[error("bucket {bucket:?} exists, and its owner is {owner:?}")]
    OtherOwner { bucket: String, owner: String },
    #[error("a scrub is already running")]
    ScrubRunning,
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, std::io::Error),
    #[error("there is no listener on {0}")]
    NoSuchListener(SocketAddr),
    #[error("cannot listen on {0:?}: {1}")]
    ListenForMemory(PathBuf, std::io::Error),
    #[error("there is no listener on {0:?}")]
    NoSuchShmListener(PathBuf),
    #[error("RDMA device {0:?} has already been added")]
    RdmaDeviceExists(String),
    #[error("RDMA device {0:?} has not been added")]
    NoSuchRdmaDevice(String),
    #[error("{0}")]
    BadOption(&'static str),
    #[error("cannot open the access log {0:?}: {1}")]
    AccessLog(String, std::io::Error),
    #[error("cannot use the state file {0:?}: {1}")]
    StateFile(PathBuf, std::io::Error),
    #[error("{0}")]
    BadState(String),
    #[error("this target is in cluster {0:?}, {1}")]
    InCluster(String, &'static str),
    #[error("this target is in no cluster; call s3_join_cluster first")]
    NoCluster,
    #[error("shard {0:?} {1}")]
    Shard(String, String),
    #[error("{0}")]
    Cluster(String),
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error(transparent)]
    NoPlace(#[from] NoPlace),
    #[error("cannot get random bytes: {0}")]
    Random(getrandom::Error),
    #[error(transparent)]
    Open(#[from] kantele_store::OpenError),
    #[error(transparent)]
    Store(#[from] kantele_store::Error),
    #[error(transparent)]
    User(#[from] UserError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Rdma(#[from] kantele_rdma::Error),
    #[error(transparent)]
    Memory(#[from] OutOfMemory),
}

impl Error {
    /// `predicate` completes a sentence that starts with the shard.
    pub(super) fn shard(name: &str, predicate: impl Into<String>) -> Self {
        Self::Shard(name.into(), predicate.into())
    }
}

impl From<ListenError> for Error {
    fn from(error: ListenError) -> Self {
        match error {
            ListenError::Bind(address, cause) => Self::Listen(address, cause),
            ListenError::Tls(error) => Self::Tls(error),
        }
    }
}
