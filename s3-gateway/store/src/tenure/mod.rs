//! Being a store's only owner. `docs/store-format.md` gives the protocol, and says why it is safe.
//!
//! - The owner is whoever wrote the *claim* last. An owner only ever reads that block.
//! - An owner acts only within a lease from a read that found its own claim. So a newcomer that has written its claim,
//!   and waited for that long, is alone.
//! - The *heartbeat* tells a newcomer whether there is an owner, and how long its lease is.
//! - A reservation stops the writes that an owner had already submitted when it was paused.
//!
//! `sign` says what the two blocks mean, `heart` reads and writes them, `keeper` holds one device's reservation, and
//! `protocol` puts the steps in order. This folder and the lease are the only parts of the store that know a clock.

mod heart;
mod keeper;
mod protocol;
mod sign;
#[cfg(test)]
mod tests;
mod timing;

pub use protocol::{Applicant, Lock, Succession, Tenure};
