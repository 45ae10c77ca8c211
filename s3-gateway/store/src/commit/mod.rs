//! Changing the index, and making that durable.
//!
//! A [`Change`] goes through the queue to the committer. Its stager decides the change, evicts for it if need be, and
//! stages its records in a group, which its log keeper appends to the log. Beside the committer, the checkpointer and
//! the spiller empty the log, and the grower adds devices. The [`Owner`] runs all four.

mod admission;
mod change;
mod checkpointer;
mod committer;
mod decide;
mod device_set;
mod eviction;
mod group;
mod grower;
mod inbox;
mod jobs;
mod log_keeper;
mod owner;
mod owner_state;
mod precondition;
mod published;
mod queue;
pub mod quota;
mod spiller;
mod stager;
mod store_state;

pub use admission::IndexLimits;
pub use change::{Change, Description};
pub use group::GROUP_COMMITS_MAX;
pub use owner::{Durable, Duty, Owner};
pub use precondition::Precondition;
pub use published::{Outlet, Published};
pub use queue::{Outcomes, Queued, QueuedChanges, Queues};
pub use store_state::StoreState;
