//! One session's requests, from the submission ring to the device and back. All of it is plain callbacks on the
//! session's reactor. Once its queues have grown to the session's depth it allocates nothing, and its only system call
//! is a doorbell.
//!
//! A read passes through these files:
//!
//! 1. `poll` runs on every turn of the reactor, and copies new submissions out of the `rings`.
//! 2. `feeder` has the `plan` check a submission and turn it into `span`s, and enters the request in the `ledger`.
//! 3. `feeder` cuts the spans into pieces. A piece that the device cannot reach gets a buffer from `bounce`.
//! 4. `device_queue` gives the device each piece as a `transfer`, and on a later look finds it finished.
//! 5. When the last piece has finished, the `ledger` makes the completion, and `poll` posts that to the `rings`.
//!
//! `recall` is for a device that is past its deadline, and `standing` says whether the session can go on. `rota` limits
//! the share of a turn that goes to a process with many sessions.

mod bounce;
mod device_queue;
mod feeder;
mod ledger;
mod per_process;
mod plan;
mod poll;
mod recall;
mod rings;
mod rota;
mod span;
mod standing;
#[cfg(test)]
mod tests;
mod transfer;

pub use bounce::BOUNCE_BUFFER_BYTES;
pub use poll::DataPath;
pub use rings::{Dialect, SessionRings};
pub use standing::Broken;
