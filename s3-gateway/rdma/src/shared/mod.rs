//! The transport for clients on the same machine, whose windows lie in memory that they have handed over.
//!
//! A client connects to a Unix socket, and sends a greeting with a sealed memfd. The server answers with a line: an id
//! for tokens, or `!` and a reason. The grant lasts as long as the connection. The server closes its end only when it
//! will not touch the memory again.

mod grant;
mod listener;
mod transfer;

pub use grant::{Grant, SealedMemory};
pub(crate) use listener::Grants;
pub use listener::{Listener, ListenerConfig};
pub use transfer::Transfer;

const MAGIC: &[u8; 8] = b"KANTSHM1";
/// The magic, and then the one access key that may name the memory, padded with NULs.
const GREETING_BYTES: usize = MAGIC.len() + 128;
