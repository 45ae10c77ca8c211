//! SigV4's canonical request: the one spelling of a request on which its sender and we agree.
//!
//! ```text
//! METHOD
//! PATH
//! NAME=VALUE&NAME=VALUE      the parameters, escaped and sorted
//! NAME:VALUE,VALUE           a line for each signed header
//!
//! NAME;NAME                  the names of the signed headers
//! PAYLOAD                    the body's SHA-256, or the name of another payload mode
//! ```

use std::borrow::Cow;

use http::HeaderMap;
use percent_encoding::utf8_percent_encode;
use sha2::{Digest, Sha256};

use super::claim::Claim;
use crate::protocol::request::{ESCAPED, Request};

/// Enough for a usual request, so that the text is allocated once.
const USUAL_BYTES: usize = 1024;

/// Where the request that was signed may differ from the one that has arrived.
pub(super) struct Spelling<'a> {
    escaped_path: &'a str,
    /// The names of headers, and the values that stand in the place of theirs.
    headers: &'a [(&'a str, String)],
    /// The same for parameters.
    pub parameters: &'a [(&'a str, String)],
}

impl<'a> Spelling<'a> {
    pub fn new(escaped_path: &'a str, headers: &'a [(&'a str, String)]) -> Self {
        Self {
            escaped_path,
            headers,
            parameters: &[],
        }
    }
}

fn value_in<'a>(replacements: &'a [(&str, String)], name: &str) -> Option<&'a str> {
    let (_, value) = replacements.iter().find(|(replaced, _)| *replaced == name)?;
    Some(value)
}

/// The SHA-256 of the canonical request, in hex.
pub(super) fn hash(request: &Request, claim: &Claim, spelling: &Spelling) -> hex::Buffer<32> {
    let digest: [u8; 32] = Sha256::digest(text(request, claim, spelling)).into();
    hex::Buffer::new().const_format(&digest)
}

pub(super) fn text(request: &Request, claim: &Claim, spelling: &Spelling) -> Vec<u8> {
    let mut text = Vec::with_capacity(USUAL_BYTES);
    push_line(&mut text, request.method.as_str());
    push_line(&mut text, spelling.escaped_path);
    push_query_line(&mut text, request, claim, spelling);
    for &name in &claim.signed_names {
        match value_in(spelling.headers, name) {
            Some(value) => push_line(&mut text, &format!("{name}:{value}")),
            None => push_header_line(&mut text, &request.headers, name),
        }
    }
    push_line(&mut text, "");
    push_line(&mut text, claim.signed_headers);
    text.extend_from_slice(claim.payload.as_bytes());
    text
}

fn push_line(text: &mut Vec<u8>, line: &str) {
    text.extend_from_slice(line.as_bytes());
    text.push(b'\n');
}

fn escaped(text: &str) -> Cow<'_, str> {
    utf8_percent_encode(text, ESCAPED).into()
}

fn push_query_line(text: &mut Vec<u8>, request: &Request, claim: &Claim, spelling: &Spelling) {
    // A signature cannot cover itself.
    let is_signature = |name: &str| claim.is_presigned && name == "X-Amz-Signature";
    let mut parameters: Vec<_> = request
        .query
        .iter()
        .filter(|(name, _)| !is_signature(name))
        .map(|(name, value)| {
            (
                escaped(name),
                escaped(value_in(spelling.parameters, name).unwrap_or(value)),
            )
        })
        .collect();
    parameters.sort_unstable();

    for (index, (name, value)) in parameters.iter().enumerate() {
        if index > 0 {
            text.push(b'&');
        }
        text.extend_from_slice(name.as_bytes());
        text.push(b'=');
        text.extend_from_slice(value.as_bytes());
    }
    text.push(b'\n');
}

/// A header that was sent several times has one line, with commas between its values.
fn push_header_line(text: &mut Vec<u8>, headers: &HeaderMap, name: &str) {
    text.extend_from_slice(name.as_bytes());
    text.push(b':');
    for (index, value) in headers.get_all(name).iter().enumerate() {
        if index > 0 {
            text.push(b',');
        }
        push_words(text, value.as_bytes());
    }
    text.push(b'\n');
}

/// Appends a header's value with one space between its words, and none around them.
fn push_words(text: &mut Vec<u8>, value: &[u8]) {
    let words = value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    for (index, word) in words.enumerate() {
        if index > 0 {
            text.push(b' ');
        }
        text.extend_from_slice(word);
    }
}
