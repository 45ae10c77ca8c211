//! The client's threads, which are kept from one call to the next.

mod helpers;
mod pool;
mod queue;

pub use helpers::Helpers;
pub use queue::{CallQueue, Pending};
