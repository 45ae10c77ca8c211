//! A function for each operation. Each is given what it works on, already authorised.

pub mod absent;
pub mod acl;
pub mod attributes;
pub mod batch;
pub mod buckets;
pub mod complete;
pub mod copy;
pub mod delete;
pub mod get;
pub mod lifecycle;
pub mod list_buckets;
pub mod list_objects;
pub mod list_uploads;
pub mod multipart;
pub mod put;
mod redescribe;
pub mod rename;
pub mod tagging;

/// Reads the bytes as each kind of XML body that a request can have, and returns how many kinds they parse as.
#[cfg(any(test, feature = "fuzzing"))]
pub fn parse_as_every_document(document: &[u8]) -> usize {
    use super::rules::assembly::Manifest;
    use crate::protocol::xml::parse;

    let parses = [
        parse::<Manifest>(document).is_ok(),
        parse::<delete::DeleteList>(document).is_ok(),
        parse::<super::rules::lifecycle_document::Configuration>(document).is_ok(),
        parse::<acl::Policy>(document).is_ok(),
        parse::<tagging::Tagging>(document).is_ok(),
        parse::<buckets::Configuration>(document).is_ok(),
    ];
    parses.into_iter().filter(|&is_ok| is_ok).count()
}
