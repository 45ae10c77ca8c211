//! Who sent a request, and what they may do.
//!
//! [`verify`] checks AWS Signature Version 4. It reads what the request says about its signature (`claim`), hashes the
//! request as its sender did (`canonical`), and compares with the key (`signing_key`) of the user whom the claim names
//! (`users`). The body arrives later, so the result says how the body is to be checked (`payload`).

mod canonical;
mod claim;
mod payload;
mod signing_key;
mod sigv4;
mod users;

pub use payload::{ChunkVerifier, PayloadMode};
pub use sigv4::verify;
pub use users::{Access, Grant, KeyConfig, User, UserConfig, UserError, Users};
