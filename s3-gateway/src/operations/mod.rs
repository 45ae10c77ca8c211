//! S3's operations. A request goes through these files in order:
//!
//! 1. `service` takes it from the HTTP layer, checks its signature, and in the end counts and answers it.
//!    `browser` refuses preflights and forms, which have no signature in their heads.
//! 2. `route` finds its `operation`, which has a name and says what access it needs.
//!    `addressing` refuses one whose host has been misread.
//! 3. `access` checks that access, and looks up what the operation is on. It finds buckets in a `directory`.
//! 4. `dispatch` calls one of the `handlers`, which share the `rules`.
//!
//! In a `cluster`, a request about a key is first taken to its shard, and any other is answered from the catalog.

mod access;
mod addressing;
mod browser;
mod cluster;
mod directory;
mod dispatch;
mod handlers;
mod operation;
mod route;
mod rules;
mod service;

#[cfg(any(test, feature = "fuzzing"))]
pub use handlers::parse_as_every_document;
