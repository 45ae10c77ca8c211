//! A device that a thread of its own drives, for callbacks and for use by many threads.
//!
//! Callers hold the `handle`, and leave commands in the `inbox`. The `driver` thread carries them out.

mod driver;
mod handle;
mod inbox;

pub use handle::Background;
