//! A file or a kernel block device, with no server.
//!
//! `file` opens it. `backend` turns each request into one `call` for each segment, and the `engine` runs those.

mod backend;
mod call;
mod engine;
mod file;

pub use backend::LocalBackend;
