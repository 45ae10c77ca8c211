//! A crash-safe object store on block devices: an extent allocator, a write-ahead log, and an ordered index in memory
//! that is checkpointed. `docs/store-format.md` gives the bytes, and says why each crash point is safe.
//!
//! One thread runs the [`Owner`], which commits. Any thread looks things up in a [`Snapshot`], and moves data through
//! a [`LocalStore`] of its own. Apart from its [`Tenure`], the store knows no clock and no source of randomness, so a
//! seed replays any run.

mod catalog;
mod changes;
mod checkpoint;
mod content;
mod disks;
mod error;
mod format;
mod free_list;
mod index;
mod journal;
mod lease;
pub mod limits;
mod local;
mod members;
mod mirror;
mod mount;
mod owner;
mod reader;
mod recovery;
mod scrub;
#[cfg(test)]
mod simulator;
mod space;
mod store;
mod tenure;
#[cfg(test)]
mod tests;
mod unmap;
mod writer;

pub use catalog::{Bucket, Object, Part, Snapshot, Upload};
pub use changes::{Condition, Description};
pub use content::{Content, Location};
pub use error::{Error, OpenError};
pub use format::Process;
pub use lease::Lease;
pub use local::LocalStore;
pub use members::probe;
pub use mount::{Mode, Options};
pub use owner::Owner;
pub use reader::{Chunk, Reader};
pub use scrub::{Damage, ScrubReport};
pub use store::{Status, Store};
pub use tenure::{Applicant, Lock, Tenure};
pub use writer::Writer;
