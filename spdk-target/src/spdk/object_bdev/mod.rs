//! An object of the store as a read-only bdev.
//!
//! `registration` makes and deletes such a bdev, `state` is what SPDK holds for it, and `read` serves its I/O.
//! `spdk-sys/object_bdev.c` has the parts that need the layouts of SPDK's structures.

mod cursor;
mod read;
mod registration;
mod state;

pub use registration::{ObjectBdev, register_module};
