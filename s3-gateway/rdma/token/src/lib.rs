//! The text with which an S3 request names a window of its client's memory, in each dialect, and the receipt for a
//! download. Both ends use it. `docs/rdma.md` describes the dialects.

mod address;
pub mod discovery;
mod endpoint;
mod field;
mod headers;
pub mod receipt;
mod token;

pub use address::{Port, as_gid};
pub use endpoint::Endpoint;
pub use field::{TokenError, hex_field};
pub use headers::{BYTES_MOVED, DECLINE_REASON, DIAL_HEADER, DIAL_REPLY, HEADER, REPLY};
pub use token::{Peer, Token, Window};
