//! Undoing what reverse proxies do to signed headers.
//!
//! Invariants:
//! - A request means the same with each guess as it does as it has arrived. So a signature that matches a guess
//!   vouches for what is done.
//! - There are at most four guesses.

use super::claim::Claim;
use crate::protocol::host;
use crate::protocol::request::Request;

/// Headers that concern one hop alone, which a proxy uses up, and the values that clients give them.
const HOP_HEADERS: [(&str, &str); 4] = [
    ("connection", "keep-alive"),
    ("expect", "100-continue"),
    ("te", "trailers"),
    ("transfer-encoding", "chunked"),
];

/// Guesses at what the client has signed. Each has names of headers, with values in place of those that have arrived.
pub(super) fn original_headers(request: &Request, claim: &Claim, domain: &str) -> Vec<Vec<(&'static str, String)>> {
    let of_hop = hop_headers(request, claim);
    let mut guesses = Vec::new();
    for host in original_hosts(request, domain) {
        guesses.push([&of_hop[..], &[("host", host)]].concat());
    }
    if !of_hop.is_empty() {
        guesses.push(of_hop);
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

/// The other hosts that the client may have named.
fn original_hosts(request: &Request, domain: &str) -> Vec<String> {
    let arrived = request.header("host").unwrap_or_default();
    // Each proxy of a chain adds to these lists, and the first entry is the client's.
    let forwarded = |name| request.header(name)?.split(',').next().map(str::trim);
    let named = forwarded("x-forwarded-host").unwrap_or(arrived);
    let mut hosts = vec![named.to_owned()];
    match named.strip_suffix(":80").or(named.strip_suffix(":443")) {
        Some(without_usual_port) => hosts.push(without_usual_port.into()),
        None => match forwarded("x-forwarded-port") {
            Some(port) => hosts.push(format!("{named}:{port}")),
            None => hosts.extend([format!("{named}:80"), format!("{named}:443")]),
        },
    }
    // Anyone can add those headers, so they must not turn the request to another bucket.
    let bucket = host::bucket_in(arrived, domain);
    hosts.retain(|host| host != arrived && host::bucket_in(host, domain) == bucket);
    hosts
}
