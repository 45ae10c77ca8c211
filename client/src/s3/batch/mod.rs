//! Calls about many keys of one bucket.
//!
//! A call is cut into `rounds`. For a Kantele target, a round is one batch `request`, and small calls are one round. A
//! value that is too large for a round goes by plain requests, as does every key if the server has no batches.

mod get;
mod keys;
mod put;
mod request;
mod rounds;
mod values;

pub use get::{get_many, get_one};
pub use keys::{delete_many, lookup_many};
pub use put::{put_many, put_one};
pub use rounds::{BatchCall, Results, ShardChoice, check_call};
pub use values::{Get, Put};
