//! S3 on per-thread executors, over [`kantele_store`]. Payloads move in HTTP bodies or through a window of the
//! client's memory. `docs/s3.md` says what is supported, and the limits.
//!
//! The modules form layers, and each imports only from those before it:
//!
//! | Layer | Holds |
//! |---|---|
//! | `protocol` | S3's language: requests, signatures, XML, checksums and errors |
//! | `config`, `budget`, `access_log` | The operator's settings, the connections' memory, and the log file |
//! | `http` | Listeners and connections. It takes a handler, and knows no store |
//! | `cluster` | What a target knows of its cluster, and its ways to etcd and to the other targets |
//! | `stats`, `state`, `context` | What is counted, what outlives a request, and what one request runs against |
//! | `transport` | A payload's source or sink: an HTTP body, or a window reached by verbs or shared memory |
//! | `operations` | Routing, authorisation, and a handler for each operation |
//! | `control` | What the operator manages |

mod access_log;
mod budget;
mod cluster;
mod config;
mod context;
mod control;
mod http;
mod operations;
#[cfg(any(test, feature = "fuzzing"))]
pub mod parsers;
mod protocol;
mod state;
mod stats;
mod transport;

pub use config::{
    Access, BucketConfig, ClusterConfig, Etag, Grant, KeyConfig, ListenerConfig, Options, OptionsChange, ShardConfig,
    StoreConfig, UserConfig,
};
pub use control::{
    BucketStatus, CacheCounts, ClusterStatus, Error, Fullness, Gateway, Host, PinnedObject, ScrubStatus, ShardState,
    ShardStatus, StateFile, StoreStatus,
};
pub use kantele_rdma::DeviceConfig;
pub use kantele_rdma::ShmListenerConfig;
pub use kantele_store::Process;
pub use stats::{Stats, Traffic};
