//! Undoing what reverse proxies, and Node.js, do to signed headers.
//!
//! Invariants:
//! - A request means the same with each guess as it does as it has arrived. So a signature that matches a guess
//!   vouches for what is done.
//! - There are at most four guesses.

use http::{HeaderName, HeaderValue};

use super::claim::Claim;
use crate::protocol::request::Request;
use crate::protocol::{encoded_words, host};

/// Headers that concern one hop alone, which a proxy uses up, and the values that clients give them.
const HOP_HEADERS: [(&str, &str); 4] = [
    ("connection", "keep-alive"),
    ("expect", "100-continue"),
    ("te", "trailers"),
    ("transfer-encoding", "chunked"),
];

/// Guesses at what the client has signed. Each has names of headers, with values in place of those that have arrived.
pub(super) fn original_headers<'a>(request: &'a Request, claim: &Claim, domain: &str) -> Vec<Vec<(&'a str, String)>> {
    let restored = [hop_headers(request, claim), metadata_in_utf8(request)].concat();
    let mut guesses = Vec::new();
    for host in original_hosts(request, domain) {
        guesses.push([&restored[..], &[("host", host)]].concat());
    }
    if !restored.is_empty() {
        guesses.push(restored);
    }
    guesses
}

fn hop_headers(request: &Request, claim: &Claim) -> Vec<(&'static str, String)> {
    let is_signed = |name| claim.signed_headers.split(';').any(|signed| signed == name);
    let mut headers = Vec::new();
    for (name, usual) in HOP_HEADERS {
        if is_signed(name) && request.header(name) != Some(usual) {
            headers.push((name, usual.into()));
        }
    }
    // A length of 0 may be left out. A signed length limits the body, so it is put back only where there is none.
    let has_body = request.header("content-length").is_some() || request.header("transfer-encoding").is_some();
    if is_signed("content-length") && !has_body {
        headers.push(("content-length", "0".into()));
    }
    headers
}

/// Node.js sends a header in Latin-1 which its SDKs have signed in UTF-8. As metadata, both read back the same.
fn metadata_in_utf8(request: &Request) -> Vec<(&str, String)> {
    let mut headers = Vec::new();
    for name in request.headers.keys().map(HeaderName::as_str) {
        let mut lines = request.headers.get_all(name).iter().map(HeaderValue::as_bytes);
        if name.starts_with("x-amz-meta-")
            && let (Some(value), None) = (lines.next(), lines.next())
            && str::from_utf8(value).is_err()
        {
            let text = encoded_words::text_of(value);
            headers.push((name, text.split_ascii_whitespace().collect::<Vec<_>>().join(" ")));
        }
    }
    headers
}

/// The other hosts that the client may have named.
fn original_hosts(request: &Request, domain: &str) -> Vec<String> {
    let arrived = request.header("host").unwrap_or_default();
    let named = request.claimed_host();
    let mut hosts = vec![named.to_owned()];
    match named.strip_suffix(":80").or(named.strip_suffix(":443")) {
        Some(without_usual_port) => hosts.push(without_usual_port.into()),
        None => match request.forwarded("x-forwarded-port") {
            Some(port) => hosts.push(format!("{named}:{port}")),
            None => hosts.extend([format!("{named}:80"), format!("{named}:443")]),
        },
    }
    // Anyone can add those headers, so they must not turn the request to another bucket.
    let bucket = host::bucket_in(arrived, domain);
    hosts.retain(|host| host != arrived && host::bucket_in(host, domain) == bucket);
    hosts
}
