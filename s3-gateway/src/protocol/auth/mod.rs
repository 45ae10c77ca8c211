//! Who sent a request, and what they may do.

mod sigv4;
mod users;

pub use sigv4::{ChunkVerifier, PayloadMode, verify};
pub use users::{Access, Grant, User, UserConfig, UserError, Users};
