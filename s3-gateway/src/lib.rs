//! S3 on per-thread executors, over [`kantele_store`]. Payloads move in HTTP bodies or by RDMA.
//! `docs/s3.md` says what is supported, and the limits.

mod access_log;
mod auth;
mod budget;
mod checksum;
mod config;
mod context;
mod error;
mod gateway;
mod http;
mod metadata;
mod open_store;
mod operations;
#[cfg(any(test, feature = "fuzzing"))]
pub mod parsers;
mod payload;
mod pinned_object;
mod range;
mod rdma;
mod request;
mod stats;
mod time;
mod xml;

pub use config::{Access, Etag, Grant, ListenerConfig, Options, OptionsChange, StoreConfig, UserConfig};
pub use gateway::{Error, Gateway};
pub use kantele_rdma::DeviceConfig;
pub use kantele_rdma::shared::ListenerConfig as ShmListenerConfig;
pub use kantele_store::Process;
pub use open_store::{Host, ScrubStatus, StoreStatus};
pub use pinned_object::PinnedObject;
pub use stats::{Stats, Traffic};
