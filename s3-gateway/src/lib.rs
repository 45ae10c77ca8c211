//! S3 on per-thread executors, over [`kantele_store`]. Payloads move in HTTP bodies or by RDMA.
//! `docs/s3.md` says what is supported, and the limits.

mod access_log;
mod budget;
mod config;
mod context;
mod control;
mod http;
mod operations;
#[cfg(any(test, feature = "fuzzing"))]
pub mod parsers;
mod protocol;
#[allow(dead_code)]
mod state;
mod stats;
mod transport;

pub use config::{Access, Etag, Grant, ListenerConfig, Options, OptionsChange, StoreConfig, UserConfig};
pub use control::{Error, Gateway, Host, PinnedObject, ScrubStatus, StoreStatus};
pub use kantele_rdma::DeviceConfig;
pub use kantele_rdma::shared::ListenerConfig as ShmListenerConfig;
pub use kantele_store::Process;
pub use stats::{Stats, Traffic};
