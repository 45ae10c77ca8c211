//! How records get to the disk and back: the log, the checkpoint, and what a mount does about damage to either.
//!
//! This floor moves records. What they mean is the index's business, one floor up.

mod checkpoint;
mod journal;
mod recovery;

pub use checkpoint::Checkpoint;
pub use journal::{Journal, Tail, default_log_blocks};
pub use recovery::{RecordSink, Recovery};
