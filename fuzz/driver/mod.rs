//! Turns bytes into a sequence of signed S3 requests, sends them to a fresh gateway, and checks the answers.
//!
//! The fuzz target `operations` and the test `s3-gateway/tests/signed_requests.rs` both include this folder. It uses
//! only the gateway's public API and a loopback connection.
//!
//! One step goes through these files, and `session` leads it through them:
//!
//! 1. `operations` and its `drafter` draft a valid request from the input's `choices` and the `model` of what is stored.
//! 2. `mutations` sometimes damages the draft, which is signed all the same.
//! 3. `signing` frames and signs it, and `connection` sends it to the `server`.
//! 4. `response` checks the answer's form, and the `model` notes what has been acknowledged.

mod checksums;
mod choices;
mod connection;
mod disk;
mod draft;
mod drafter;
mod model;
mod mutations;
mod operations;
mod response;
mod server;
mod session;
mod signing;
mod values;
mod window;

#[cfg(test)]
pub use operations::OPERATIONS;
pub use session::run;
