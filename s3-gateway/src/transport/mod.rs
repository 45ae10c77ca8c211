//! How a payload travels: in an HTTP body, or through a window of the client's memory.
//!
//! An upload has a [`Source`], and a download a [`Sink`]. Each is negotiated once from the request's headers, and hides
//! from the operation which way the bytes take: `body`, or `window`, which is reached by RDMA verbs or by shared memory.
//! A `batch` has many payloads, which all take one of those ways.

pub mod batch;
pub mod body;
mod sink;
mod source;
pub mod window;

pub use sink::Sink;
pub use source::Source;
