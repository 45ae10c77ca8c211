//! What a store holds, in RAM: one ordered map, read as buckets, objects, uploads and parts.
//!
//! A `tree` of `entry` values and the `ledger` of what each bucket holds make up the `root`, which applies records. The
//! `catalog` reads it for the store's users, and `rebuild` makes it at a mount.

mod catalog;
mod entry;
mod footprint;
mod handles;
mod ledger;
mod rebuild;
mod root;
mod shared_contents;
mod snapshot;
mod tree;
mod used_extents;
mod uses;

pub use catalog::{Bucket, Object, Part, Settings, Upload};
pub use entry::Entry;
pub use footprint::Footprint;
pub use handles::Handle;
pub use ledger::{CacheState, Holdings};
pub use rebuild::Rebuild;
pub use root::{Index, drop_leaves_in_slices};
pub use snapshot::{CacheCounts, Snapshot, Usage};
pub use tree::{Leaves, Oldest};
pub use uses::{Keep, Keeps, TICK_INTERVAL, UseClock};
