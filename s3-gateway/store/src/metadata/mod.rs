//! How records get to the disk and back: the log and its spills, the checkpoint, and what a mount does about damage.
//!
//! This floor moves records. What they mean is the index's business, one floor up.

mod backlog;
mod batch;
mod checkpoint;
mod checkpoint_load;
mod checkpoint_write;
mod extent_map;
mod journal;
mod recovery;
mod replay;
mod ring;
mod spill;
mod whole;

pub use backlog::Stretch;
pub use batch::Batch;
pub use checkpoint::Checkpoint;
pub use checkpoint_write::FrameWriter;
pub use extent_map::{is_map_intact, read_extent_map};
pub use journal::{Journal, Tail, default_log_blocks};
pub use recovery::{RecordSink, Recovery};
pub use spill::{Spill, Spills};
pub use whole::Metadata;
