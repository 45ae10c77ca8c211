//! S3's language, apart from any store or socket: requests, signatures, XML, ranges, checksums and errors.

pub mod auth;
pub mod checksum;
pub mod error;
pub mod metadata;
pub mod range;
pub mod request;
pub mod time;
pub mod xml;
