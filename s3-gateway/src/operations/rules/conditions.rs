//! Conditional reads, writes and deletes.
//!
//! A read's conditions are checked here. Those of a change become a [`Precondition`], which the commit decides.

use kantele_store::{Object, Precondition, Upload};

use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::metadata::{Etag, Metadata};
use crate::protocol::request::Request;
use crate::protocol::store_terms::ObjectFacts;
use crate::protocol::time::{parse_http_date, parse_iso_date};

/// The names of the four headers that make a read conditional.
pub struct ReadHeaders {
    if_match: &'static str,
    if_none_match: &'static str,
    if_modified_since: &'static str,
    if_unmodified_since: &'static str,
}

impl ReadHeaders {
    pub fn names(&self) -> [&'static str; 4] {
        [
            self.if_match,
            self.if_none_match,
            self.if_modified_since,
            self.if_unmodified_since,
        ]
    }
}

pub const ON_OBJECT: ReadHeaders = ReadHeaders {
    if_match: "if-match",
    if_none_match: "if-none-match",
    if_modified_since: "if-modified-since",
    if_unmodified_since: "if-unmodified-since",
};

pub const ON_COPY_SOURCE: ReadHeaders = ReadHeaders {
    if_match: "x-amz-copy-source-if-match",
    if_none_match: "x-amz-copy-source-if-none-match",
    if_modified_since: "x-amz-copy-source-if-modified-since",
    if_unmodified_since: "x-amz-copy-source-if-unmodified-since",
};

pub const ON_RENAME_SOURCE: ReadHeaders = ReadHeaders {
    if_match: "x-amz-rename-source-if-match",
    if_none_match: "x-amz-rename-source-if-none-match",
    if_modified_since: "x-amz-rename-source-if-modified-since",
    if_unmodified_since: "x-amz-rename-source-if-unmodified-since",
};

/// Whether a read is to be served, or the client has the object already.
#[derive(PartialEq, Eq)]
pub enum Freshness {
    Modified,
    NotModified,
}

/// HTTP's dates have whole seconds, so times are compared in those.
fn seconds(ms: u64) -> u64 {
    ms / 1000
}

/// Checks the conditions of a read. A condition on the ETag overrides its twin on the date.
pub fn check_read(request: &Request, headers: &ReadHeaders, object: &impl ObjectFacts) -> Result<Freshness> {
    let has_etag_in = |list| Etag::of(object.attributes()).is_in(list);
    // A header that is not a date is ignored.
    let changed_since = |header| {
        let since_ms = parse_http_date(request.header(header)?)?;
        Some(seconds(object.modified_ms()) > seconds(since_ms))
    };

    let is_the_expected_version = match request.header(headers.if_match) {
        Some(list) => has_etag_in(list),
        None => changed_since(headers.if_unmodified_since) != Some(true),
    };
    if !is_the_expected_version {
        return Err(S3Error::precondition_failed());
    }
    let client_has_it = match request.header(headers.if_none_match) {
        Some(list) => has_etag_in(list),
        None => changed_since(headers.if_modified_since) == Some(false),
    };
    if client_has_it {
        Ok(Freshness::NotModified)
    } else {
        Ok(Freshness::Modified)
    }
}

/// A copy or a rename has no answer for "not modified", so that too is a failed precondition.
pub fn require_of_source(request: &Request, headers: &ReadHeaders, source: &impl ObjectFacts) -> Result<()> {
    match check_read(request, headers, source)? {
        Freshness::Modified => Ok(()),
        Freshness::NotModified => Err(S3Error::precondition_failed()),
    }
}

/// Whether a range is still wanted. If the object is not the one that `If-Range` names, all of it is.
pub fn range_applies(request: &Request, object: &Object) -> bool {
    let Some(validator) = request.header("if-range") else {
        return true;
    };
    match parse_http_date(validator) {
        Some(ms) => seconds(object.modified_ms()) == seconds(ms),
        None => !validator.starts_with("W/") && Etag::of(object.attributes()).is_in(validator),
    }
}

/// The condition of a put, a copy or a completion, if it has one.
pub fn for_write(request: &Request) -> Option<Precondition> {
    let mut all = Vec::new();
    if let Some(list) = request.header("if-match") {
        all.push(has_etag_in(list));
    }
    if let Some(list) = request.header("if-none-match") {
        all.push(!has_etag_in(list));
    }
    (!all.is_empty()).then_some(Precondition::All(all))
}

/// The condition on a rename's destination, if it has one. A condition on the ETag overrides its twin on the date.
pub fn for_rename(request: &Request) -> Option<Precondition> {
    let changed_since = |header, twin| {
        let since_ms = parse_http_date(request.header(header)?).filter(|_| request.header(twin).is_none())?;
        Some(Precondition::ModifiedMs((seconds(since_ms) + 1) * 1000..=u64::MAX))
    };
    let mut all = Vec::from_iter(for_write(request));
    all.extend(changed_since(ON_OBJECT.if_modified_since, ON_OBJECT.if_none_match));
    all.extend(changed_since(ON_OBJECT.if_unmodified_since, ON_OBJECT.if_match).map(|changed| !changed));
    (!all.is_empty()).then_some(Precondition::All(all))
}

/// What an object must be like to be deleted, as a client gave it.
pub struct DeleteConditions<'a> {
    pub etags: Option<&'a str>,
    pub bytes: Option<u64>,
    pub modified: Option<&'a str>,
}

/// The condition of a delete, if it has one. Deleting what is not there succeeds, whatever the condition.
pub fn for_delete(given: &DeleteConditions<'_>) -> Result<Option<Precondition>> {
    let mut all = Vec::new();
    if let Some(list) = given.etags {
        all.push(has_etag_in(list));
    }
    if let Some(bytes) = given.bytes {
        all.push(Precondition::Bytes(bytes));
    }
    if let Some(text) = given.modified {
        let first_ms = seconds_to_match(text)? * 1000;
        all.push(Precondition::ModifiedMs(first_ms..=first_ms.saturating_add(999)));
    }
    if all.is_empty() {
        return Ok(None);
    }
    let is_absent = !Precondition::Exists;
    Ok(Some(Precondition::Any(vec![is_absent, Precondition::All(all)])))
}

/// Checks the condition of an AbortMultipartUpload. An upload's time never changes, so the commit need not decide again.
pub fn require_of_abort(request: &Request, upload: &Upload) -> Result<()> {
    if let Some(text) = request.header("x-amz-if-match-initiated-time")
        && seconds_to_match(text)? != seconds(upload.created_ms())
    {
        return Err(S3Error::precondition_failed());
    }
    Ok(())
}

fn seconds_to_match(text: &str) -> Result<u64> {
    match parse_http_date(text).or_else(|| parse_iso_date(text)) {
        Some(ms) => Ok(seconds(ms)),
        None => Code::InvalidArgument.fail("The time to match is not a date"),
    }
}

/// The store's form of [`Etag::is_in`]: the object exists, and its ETag is in the list.
fn has_etag_in(list: &str) -> Precondition {
    let mut any = Vec::new();
    for tag in list.split(',') {
        let tag = tag.trim().trim_start_matches("W/").trim_matches('"');
        if tag == "*" {
            return Precondition::Exists;
        }
        // The ETag is the first of an object's attributes. A tag that is not one of ours matches no object.
        if let Some(etag) = parse_etag(tag) {
            let metadata = Metadata {
                etag: Some(etag),
                ..Metadata::default()
            };
            any.push(Precondition::AttributesStartWith(metadata.encode()));
        }
    }
    Precondition::Any(any)
}

/// The ETag whose unquoted form is exactly this text.
fn parse_etag(text: &str) -> Option<Etag> {
    let (digest, parts) = text.split_once('-').unwrap_or((text, "0"));
    let etag = Etag {
        digest: hex::decode_to_array(digest).ok()?,
        parts: parts.parse().ok()?,
    };
    (etag.unquoted() == text).then_some(etag)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ETAG: Etag = Etag {
        digest: [0xab; 16],
        parts: 2,
    };

    #[test]
    fn the_etag_is_the_first_attribute() {
        let object = Metadata {
            etag: Some(ETAG),
            headers: vec![("content-type".into(), b"text/plain".to_vec())],
            tags: vec![("a".into(), "b".into())],
            upload_id: Some(1),
            ..Metadata::default()
        };
        let Precondition::Any(any) = has_etag_in(&format!("other, W/{ETAG}")) else {
            panic!("a list without a star is a choice");
        };
        let [Precondition::AttributesStartWith(start)] = &any[..] else {
            panic!("one of the tags is an ETag");
        };
        assert!(!start.is_empty());
        assert!(object.encode().starts_with(start));
    }

    #[test]
    fn only_the_exact_form_of_an_etag_is_read() {
        let digest = "ab".repeat(16);
        assert_eq!(parse_etag(&format!("{digest}-2")), Some(ETAG));
        assert_eq!(parse_etag(&digest), Some(Etag { parts: 0, ..ETAG }));
        for suffix in ["-0", "-02", "-+2", "-", "00"] {
            assert_eq!(parse_etag(&format!("{digest}{suffix}")), None, "{suffix}");
        }
        assert_eq!(parse_etag(&digest.to_uppercase()), None);
    }
}
