//! The store as its users see it.

mod caches;
mod changes;
mod destination;
mod handle;
mod local;
mod open;
mod room;
mod scrub;
mod writer;

pub use caches::Use;
pub use destination::Destination;
pub use handle::{Status, Store};
pub use local::LocalStore;
pub use scrub::{Damage, ScrubReport};
pub use writer::Writer;
