//! The store as its users see it.

mod changes;
mod handle;
mod local;
mod open;
mod room;
mod scrub;
mod writer;

pub use handle::{Status, Store};
pub use local::LocalStore;
pub use scrub::{Damage, ScrubReport};
pub use writer::Writer;
