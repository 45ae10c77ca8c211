//! What the operator manages: options, users, listeners, RDMA devices, the open store and the cluster. This is the crate's
//! top layer.
//!
//! [`Gateway`] has a method for each RPC. `gateway` defines the type, and `settings`, `listeners`, `rdma_devices`,
//! `store`, `buckets` and `membership` each add the methods of one topic.

mod buckets;
mod cluster;
mod error;
mod gateway;
mod idle_grants;
mod listeners;
mod membership;
mod memory;
mod open_store;
mod pinned_object;
mod rdma_devices;
mod settings;
mod state_file;
mod store;

pub use buckets::{BucketStatus, CacheCounts};
pub use cluster::{ClusterStatus, ShardState, ShardStatus};
pub use error::Error;
pub use gateway::Gateway;
pub use open_store::{Fullness, Host, ScrubStatus, StoreStatus};
pub use pinned_object::PinnedObject;
pub use state_file::StateFile;
