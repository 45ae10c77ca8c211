//! The `s3` subsystem: the gateway, the bdevs of its store, and the bdevs that present its objects.

mod front_end;
mod health;
mod host;
mod object_bdevs;
mod restore;

pub use front_end::S3;
pub use restore::{restore_options, restore_users};
