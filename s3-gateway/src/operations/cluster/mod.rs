//! A cluster's part in a request, whose steps are in `passage`.
//!
//! - `routing` finds the shard of a request about a key, and has `forwarding` take the request to its owner. There it
//!   runs as on a target that is alone.
//! - `dispatch` serves any other request from the catalog, with `buckets`, `listing`, `deletion` and `placement`.
//!   Those ask the shards by calls, which `answers` serves.

mod answers;
mod buckets;
mod deletion;
mod dispatch;
mod forwarding;
mod listing;
mod passage;
mod placement;
mod routing;

pub use passage::Passage;
