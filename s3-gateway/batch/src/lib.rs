//! A batch is one request about many keys of one bucket. This crate has its bytes, for both ends. `docs/batches.md`
//! describes them.
//!
//! Whatever is decoded borrows from its input, and each call decodes one entry. So a reader allocates nothing, and can
//! pause between entries.

mod fields;
pub mod limits;
mod manifest;
pub mod names;
mod outcome;

pub use fields::Malformed;
pub use manifest::{Entry, Kind, ManifestReader, ManifestWriter, MemoryName, Piece, Pieces};
pub use outcome::{Done, Outcome, Verdict};
