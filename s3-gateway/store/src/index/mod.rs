//! What a store holds, in RAM: one ordered map, read as buckets, objects, uploads and parts.

mod catalog;
mod entries;
mod footprint;
mod rebuild;
mod tree;

pub use catalog::{Bucket, Object, Part, Snapshot, Upload};
pub use footprint::Footprint;
pub use rebuild::Rebuild;
pub use tree::{Index, Retirement, Trail};
