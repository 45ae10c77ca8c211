//! Changing the index, and making that durable.

mod owner;
mod precondition;
mod state;

pub use owner::{Durable, GROUP_COMMITS_MAX, Owner};
pub use precondition::Precondition;
pub use state::{COMMITS_QUEUED_MAX, Request, StoreState};
