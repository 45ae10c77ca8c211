//! Who sent a request, and what they may do.
//!
//! [`verify`] checks AWS Signature Version 4 (`sigv4`). It reads what the request says about its signature (`claim`), hashes the
//! request as its sender did (`canonical`), and compares with the key (`signing_key`) of the user whom the claim names
//! (`users`). The body arrives later, so the result says how the body is to be checked (`payload`).
//! If the signature does not match, what a proxy may have changed is put back (`proxies`), and then the client is shown
//! what has arrived (`mismatch`). The older `sigv2` and a browser's `form` are signed in ways of their own.

mod canonical;
mod claim;
mod form;
mod mismatch;
mod payload;
mod proxies;
mod signed;
mod signing_key;
mod sigv2;
mod sigv4;
pub mod tables;
mod users;
mod verification;

pub use form::verify_form;
pub use payload::{ChunkVerifier, PayloadMode};
pub use signed::Terms;
pub use signing_key::SigningKeys;
pub use users::{Access, Grant, KeyConfig, User, UserConfig, UserError, Users, read_secret};
pub use verification::verify;
