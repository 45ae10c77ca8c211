//! The rings of Kantele's extension: one producer each, no locks, and doorbells only for a side that sleeps.
//!
//! `queue` is one direction. `ends` makes the client's end and the server's end of two of them.

mod ends;
#[cfg(test)]
mod interleavings;
mod queue;

pub use ends::{ClientEnd, LOCK_FREE_RING_BYTES, ServerEnd};
pub use queue::Words;
