//! The real store on devices that lose power, fail and lie, with a plain map as the oracle. A seed decides everything.
//!
//! From the ground: `scheduler` orders tasks and I/O; `medium` and `disk` are the devices; `oracle` says what a bucket
//! must hold, and `ledger` when the store may call itself full; `requests`, `links` and `lists` say what a `client` may
//! ask, and the `cache_client` fills the room that is left; `world` runs one seed; and `runs` has the tests.

pub mod allocator;
mod cache_client;
mod client;
pub mod data;
pub mod disk;
mod groups;
mod ledger;
mod links;
mod lists;
pub mod medium;
mod oracle;
mod requests;
mod runs;
pub mod scheduler;
mod tally;
mod world;

pub use runs::is_taken_out;
