//! A request's payload: taking off its framing, checking it, and writing it to the store.

mod body;
mod chunked;
mod digests;
mod ingest;
mod md5;

pub use body::{Collected, RequestBody};
#[cfg(any(test, feature = "fuzzing"))]
pub use chunked::Decoder;
pub use digests::{Digests, Expected};
pub use ingest::{Stored, from_rdma, from_stream};
