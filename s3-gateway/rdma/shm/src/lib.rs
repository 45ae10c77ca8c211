//! The transport for clients on the same machine, whose windows lie in memory that they have handed over. This crate
//! has its protocol and the client's half; `kantele-shm-server` has the server's.

mod fence;
mod grant;
pub mod protocol;
mod sealed_memory;

pub use fence::{FENCE_BYTES, Fence};
pub use grant::Grant;
pub use sealed_memory::SealedMemory;
