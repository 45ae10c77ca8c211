//! The server's half of S3 through shared memory: the socket, the memory that clients have handed over, and copying
//! to and from it. `kantele-shm` has the protocol.

mod budget;
mod client_memory;
mod grants;
mod ledger;
mod listener;
mod loan;
mod pages;
mod segments;
mod window;

pub use grants::{Grant, Grants};
pub use listener::{ShmListener, ShmListenerConfig};
pub use window::{ShmWindow, WindowError};
