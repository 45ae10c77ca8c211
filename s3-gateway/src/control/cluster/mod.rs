//! A target as a member of its cluster. All of this runs on the thread that commits, so a target whose reactor is stuck
//! also stops renewing its lease.
//!
//! - The `member` joins by its checked `settings`, and then has `duties`: following etcd, renewing its lease, and saying
//!   how far it has followed.
//! - A `steward` looks after each shard that the target is ready to own, up to its `handover`.
//! - While the target owns a shard, it has a `tenancy` of the store, whose `parts` of buckets follow the catalog.

mod duties;
mod handover;
mod member;
mod parts;
mod settings;
mod status;
mod steward;
mod tenancy;
mod usage;

pub use member::Member;
pub use parts::require_whole_buckets;
pub use status::{ClusterStatus, ShardState, ShardStatus};
pub use steward::Steward;
pub use usage::Usage;
