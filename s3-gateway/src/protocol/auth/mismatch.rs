//! The answer to a signature that does not match. It shows what was expected to be signed, so that a client's user can
//! see what has changed on the way.
//!
//! Invariants:
//! - It shows no value that may be a secret. Whoever knows an access key can name any header as signed, also a
//!   browser's cookie or one that a proxy has added.

use super::canonical::{self, Spelling};
use super::claim::{ALGORITHM, Claim};
use super::signing_key::wrong_signature;
use crate::protocol::error::{S3Error, cut};
use crate::protocol::request::{Request, is_amz};

/// How much of the text about a request is shown. With XML's escapes, a connection's own charge still covers it.
const SHOWN_BYTES_MAX: usize = 8 << 10;
/// How much of a scope, or of a header's name, is shown.
const NAME_BYTES_MAX: usize = 256;
/// How many values are replaced. Each is searched for, so a request with more of them is not shown at all.
const HIDDEN_VALUES_MAX: usize = 16;
pub(super) const HIDDEN: &str = "HIDDEN";
/// The headers of HTTP whose values are shown, and the starts of further names. A proxy may put a secret in any other.
const SHOWN_NAMES: [&str; 10] = [
    "cache-control",
    "connection",
    "date",
    "expect",
    "expires",
    "host",
    "range",
    "te",
    "transfer-encoding",
    "user-agent",
];
const SHOWN_STARTS: [&str; 5] = ["accept", "amz-sdk-", "content-", "if-", "x-amz-meta-"];
/// S3's own headers are shown too, unless they have one of these in their names.
const SECRET_WORDS: [&str; 3] = ["key", "mfa", "token"];

/// Whether a header with this name may hold a secret.
pub(super) fn may_be_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    if SHOWN_NAMES.contains(&name.as_str()) || SHOWN_STARTS.iter().any(|start| name.starts_with(start)) {
        return false;
    }
    !is_amz(&name) || SECRET_WORDS.iter().any(|word| name.contains(word))
}

pub(super) fn of_sigv4(request: &Request, claim: &Claim, scope: &str, escaped_path: &str) -> S3Error {
    let mut error = wrong_signature();
    let signed_names = claim.signed_names.iter().copied();
    if let Some(name) = signed_names.clone().find(|name| !request.headers.contains_key(*name)) {
        let name = cut(name, NAME_BYTES_MAX);
        error = error.and(format_args!("The header {name} is signed, and has not arrived"));
    }
    let request_hash = canonical::hash(request, claim, &Spelling::new(escaped_path, &[]));
    let string_to_sign = [
        ALGORITHM,
        &claim.date,
        cut(scope, NAME_BYTES_MAX),
        request_hash.as_str(),
    ]
    .join("\n");
    error = error.with_detail("StringToSign", string_to_sign);

    let amz_parameters = request
        .query
        .iter()
        .map(|(name, _)| name.as_str())
        .filter(|name| is_amz(name));
    let headers = hidden_values(signed_names);
    let parameters = hidden_values(amz_parameters);
    if headers.len() + parameters.len() > HIDDEN_VALUES_MAX {
        return error;
    }
    let mut spelling = Spelling::new(escaped_path, &headers);
    spelling.parameters = &parameters;
    error.with_detail("CanonicalRequest", shown(&canonical::text(request, claim, &spelling)))
}

/// `string_to_sign` has [`HIDDEN`] in the place of each value that may be a secret.
pub(super) fn of_sigv2(string_to_sign: &[u8]) -> S3Error {
    wrong_signature().with_detail("StringToSign", shown(string_to_sign))
}

fn hidden_values<'a>(names: impl Iterator<Item = &'a str>) -> Vec<(&'a str, String)> {
    let secret_names = names.filter(|name| may_be_secret(name)).take(HIDDEN_VALUES_MAX + 1);
    secret_names.map(|name| (name, HIDDEN.into())).collect()
}

fn shown(text: &[u8]) -> String {
    cut(&String::from_utf8_lossy(text), SHOWN_BYTES_MAX).into()
}
