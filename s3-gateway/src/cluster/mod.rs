//! What any thread of a target knows of its cluster, and its ways to etcd and to the other targets. `docs/cluster.md`
//! has the guarantees.
//!
//! - etcd holds the `records`. Each target follows them in a `catalog`, and changes them through its `membership`,
//!   for as long as its `lease` holds.
//! - `peers` carries a request to a shard's owner, under a `stamp`. That is a client's request, or one of the `calls`.
//! - A `shard` that is open here admits requests, and holds a share of each bucket's `quota`, and its `usage`.

pub mod calls;
mod catalog;
mod lease;
mod membership;
mod peers;
pub mod quota;
pub mod records;
mod shard;
mod stamp;
mod usage;

pub use catalog::{Catalog, Leased, NoPlace, home_among};
pub use membership::{Cluster, Plan, Unavailable, View};
pub use peers::{Link, Neighbours, Peers, ReplyBody, shard_is_down, side_by_side};
pub use shard::OpenShard;
pub use stamp::{STAMP_HEADER, Stamp};
pub use usage::{BucketUsage, describe_buckets};
