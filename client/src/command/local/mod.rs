//! The side of a copy that is on this machine's file system.

mod destination;
mod draft;
mod named;

pub use destination::{FileSystems, Folder};
pub use draft::{Draft, is_draft_name, remove_if_abandoned};
pub use named::{create_whole, is_pipe, open_source};
