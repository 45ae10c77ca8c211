//! A device behind a server. No step waits, so every deadline holds throughout.
//!
//! `backend` connects, and connects again. Each `link` is one `socket`, and after the hello a `session`. The session
//! has the `registry` tell the server of a request's memory, writes scatter `lists`, and pushes to the `rings`.

mod backend;
mod index;
mod link;
mod lists;
mod registry;
mod rings;
mod session;
mod socket;

pub use backend::RemoteBackend;
