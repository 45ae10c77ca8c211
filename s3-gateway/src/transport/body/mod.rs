//! A request's payload: taking off its framing, checking it, and writing it to the store.

mod chunked;
mod digests;
mod ingest;
mod md5;
mod request_body;

#[cfg(any(test, feature = "fuzzing"))]
pub use chunked::Decoder;
pub use digests::{Digests, Expected};
pub use ingest::{Stored, from_rdma, from_stream};
pub use request_body::{Collected, RequestBody};
