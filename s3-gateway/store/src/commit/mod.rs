//! Changing the index, and making that durable.
//!
//! A [`Change`] goes through the queue to the committer, which decides it, stages its records in a group, and appends
//! the group to the log. Beside the committer, the checkpointer empties the log and the grower adds devices. The
//! [`Owner`] runs all three.

mod admission;
mod change;
mod checkpointer;
mod committer;
mod decide;
mod device_set;
mod group;
mod grower;
mod owner;
mod owner_state;
mod precondition;
mod queue;
mod store_state;

pub use admission::IndexLimits;
pub use change::{Change, Description};
pub use group::GROUP_COMMITS_MAX;
pub use owner::{Durable, Owner};
pub use precondition::Precondition;
pub use queue::{Outcomes, Queued, QueuedChanges, Queues};
pub use store_state::StoreState;
