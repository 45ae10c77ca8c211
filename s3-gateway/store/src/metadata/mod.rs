//! How records get to the disk and back: the log, the checkpoint, and what a mount does about damage to either.
//!
//! This floor moves records. What they mean is the index's business, one floor up.

mod batch;
mod checkpoint;
mod checkpoint_load;
mod checkpoint_write;
mod journal;
mod recovery;
mod replay;
mod ring;

pub use batch::Batch;
pub use checkpoint::Checkpoint;
pub use journal::{Journal, Tail, default_log_blocks};
pub use recovery::{RecordSink, Recovery};
