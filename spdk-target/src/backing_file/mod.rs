//! The file or block device under an aio or uring bdev. It is locked against other users, flushed and unmapped by us.
//!
//! `blocking` has the calls to the system, and `handle` runs them on helper threads, so that no reactor waits.

mod blocking;
mod handle;

pub use blocking::FileUser;
pub use handle::{BackingFile, Outcome};
