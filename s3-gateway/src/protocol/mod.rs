//! S3's language: requests, signatures, XML, ranges, checksums and errors. It knows no socket, and only `store_terms`
//! knows the store.

pub mod auth;
pub mod checksum;
pub mod encoded_words;
pub mod error;
pub mod form;
pub mod host;
pub mod lifecycle;
pub mod metadata;
pub mod range;
pub mod request;
pub mod store_terms;
pub mod time;
pub mod xml;
