//! Payloads and documents that travel in HTTP bodies.
//!
//! - In: `request_body` takes the framing off (`chunked`). Then `ingest` writes a payload to the store, or `gather`
//!   keeps it in memory, as for an XML `document`. `digests` checks the bytes against what is `expected`.
//! - Out: `download` sends stored bytes, and `xml_response` a document.
//! - A copy is a `duplicate`: stored bytes that are ingested again.

mod chunked;
mod digests;
mod document;
mod download;
mod duplicate;
mod expected;
mod gather;
mod ingest;
mod md5;
mod request_body;
mod xml_response;

#[cfg(any(test, feature = "fuzzing"))]
pub use chunked::Decoder;
pub use digests::Digests;
pub use document::Document;
pub use download::{BodyDownload, piece_of, stream_content};
pub use duplicate::{duplicate, duplicate_remote};
pub use expected::Expected;
pub use gather::{GatherLimits, gather, until_overdue};
pub use ingest::{Stored, write_stream};
pub use request_body::RequestBody;
pub use xml_response::{Rows, error_response, long_xml_response, xml_response};
