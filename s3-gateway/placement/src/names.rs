//! The names by which a cluster's targets tell a client where its keys are. `docs/cluster.md` describes them.

/// In every answer of a target that has joined a cluster: the cluster's name.
pub const CLUSTER_HEADER: &str = "x-kantele-cluster";
/// In an answer that another target has made: `true`.
pub const FORWARDED_HEADER: &str = "x-kantele-forwarded";

/// A signed GET of this key in the bucket `.kantele` lists the live targets, and the shards of one bucket.
pub const PLACEMENT_KEY: &str = "placement";
/// The parameter that names that bucket.
pub const BUCKET_PARAMETER: &str = "bucket";

/// The feature of serving batches that name their shard. A cluster offers it in place of plain batches.
pub const SHARD_BATCHES: &str = "shard-batches";
/// The parameter by which a batch names its shard.
pub const SHARD_PARAMETER: &str = "shard";
/// With this parameter, a batch of a cache may have keys that belong to another shard, as when that one is down.
pub const ANY_KEYS_PARAMETER: &str = "any-keys";
