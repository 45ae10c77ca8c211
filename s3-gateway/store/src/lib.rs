//! A crash-safe object store on block devices: an extent allocator, a write-ahead log, and an ordered index in memory
//! that is checkpointed. `docs/store-format.md` gives the bytes, and says why each crash point is safe.
//!
//! One thread runs the [`Owner`], which commits. Any thread looks things up in a [`Snapshot`], and moves data through
//! a [`LocalStore`] of its own. The store knows no clock and no source of randomness, so a seed replays any run.

mod catalog;
mod changes;
mod checkpoint;
mod content;
mod disks;
mod error;
mod format;
mod index;
mod journal;
pub mod limits;
mod local;
mod members;
mod mount;
mod owner;
mod reader;
mod scrub;
#[cfg(test)]
mod simulator;
mod space;
mod store;
#[cfg(test)]
mod tests;
mod writer;

pub use catalog::{Bucket, Object, Part, Snapshot, Upload};
pub use changes::{Condition, Description};
pub use content::{Content, Location};
pub use error::{Error, OpenError};
pub use local::LocalStore;
pub use mount::{Lock, Mode, Options};
pub use owner::Owner;
pub use reader::{Chunk, Reader};
pub use scrub::{Damage, ScrubReport};
pub use store::{Status, Store};
pub use writer::Writer;
