//! Checking AWS Signature Version 2, with which boto3 presigns a URL unless it is told otherwise.
//!
//! ```text
//! METHOD
//! CONTENT-MD5
//! CONTENT-TYPE
//! DATE                       or the time at which a presigned URL expires
//! NAME:VALUE,VALUE           a line for each x-amz-* header or parameter
//! /BUCKET/KEY?NAME=VALUE     with only the parameters of a fixed list
//! ```
//!
//! Invariants:
//! - A request is refused if it has a parameter that is neither signed nor known to leave the operation as it is.
//! - No request with an RDMA token passes, so none reaches a client's memory.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use http::{HeaderName, HeaderValue};
use percent_encoding::utf8_percent_encode;
use sha1::Sha1;

use super::claim::{LIFETIME_MAX_SECONDS, PAYLOAD_HEADER, SKEW_MAX_MS, UNSIGNED_PAYLOAD, check_skew};
use super::mismatch::{self, HIDDEN};
use super::payload::{PayloadMode, UNSIGNED_TRAILER};
use super::signed::{Signed, Terms};
use super::users::User;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::{
    ESCAPED_IN_PATH, Request, SIGV2_HEADERS, SIGV2_KEY_PARAMETER, SIGV2_SCHEME, STATUS_ONLY_HEADER, is_amz,
};
use crate::protocol::time;

const TOKEN_HEADERS: [&str; 3] = [kantele_token::HEADER, kantele_token::DIAL_HEADER, STATUS_ONLY_HEADER];
/// The headers of operations whose subresource SigV2 does not sign. Without that, such a URL would be a GET or a PUT.
const NEWER_HEADERS: [&str; 2] = ["x-amz-object-attributes", "x-amz-rename-source"];

/// The parameters that the signature covers, beside those that stand for headers.
const SIGNED_PARAMETERS: [&str; 34] = [
    "accelerate",
    "acl",
    "analytics",
    "cors",
    "delete",
    "inventory",
    "lifecycle",
    "location",
    "logging",
    "metrics",
    "notification",
    "object-lock",
    "partNumber",
    "policy",
    "replication",
    "requestPayment",
    "response-cache-control",
    "response-content-disposition",
    "response-content-encoding",
    "response-content-language",
    "response-content-type",
    "response-expires",
    "restore",
    "select",
    "select-type",
    "storageClass",
    "tagging",
    "torrent",
    "uploadId",
    "uploads",
    "versionId",
    "versioning",
    "versions",
    "website",
];
/// The parameters that need no signature: its own, those that choose a listing's page, and an SDK's label.
const UNSIGNED_PARAMETERS: [&str; 22] = [
    SIGV2_KEY_PARAMETER,
    "Expires",
    "Signature",
    "bucket-region",
    "continuation-token",
    "delimiter",
    "encoding-type",
    "fetch-owner",
    "id",
    "key-marker",
    "list-type",
    "marker",
    "max-buckets",
    "max-keys",
    "max-parts",
    "max-uploads",
    "part-number-marker",
    "prefix",
    "start-after",
    "upload-id-marker",
    "version-id-marker",
    "x-id",
];

/// The values of the signed headers, by their names in lower case.
type SignedHeaders = BTreeMap<String, Vec<u8>>;

/// What a request says about its signature. Only the time has been checked.
struct Claim<'a> {
    access_key: &'a str,
    /// In base64.
    signature: &'a str,
    date_line: &'a str,
}

pub(super) fn verify<'a>(request: &Request, terms: &Terms<'a>) -> Result<Signed<'a>> {
    require_allowed(terms)?;
    let claim = match request.header("authorization") {
        Some(authorization) => Claim::from_header(request, authorization, terms.now_ms)?,
        None => Claim::from_query(request, terms.now_ms)?,
    };
    let user = terms.user(claim.access_key)?;
    refuse_what_needs_sigv4(request)?;

    let mut headers = signed_headers(request)?;
    let paths = signed_paths(request);
    let is_signed = |path: &String| has_signed(user, &string_to_sign(request, &claim, &headers, path), claim.signature);
    if !paths.iter().any(is_signed) {
        for (_, value) in headers.iter_mut().filter(|(name, _)| mismatch::may_be_secret(name)) {
            *value = HIDDEN.into();
        }
        return Err(mismatch::of_sigv2(&string_to_sign(
            request, &claim, &headers, &paths[0],
        )));
    }
    Ok(Signed {
        user,
        payload: payload_mode(&headers)?,
    })
}

pub(super) fn require_allowed(terms: &Terms) -> Result<()> {
    if !terms.allows_sigv2 {
        return Code::InvalidRequest.fail(
            "The authorization mechanism you have provided is not supported. Please use AWS4-HMAC-SHA256. \
             The target's option allow_sigv2 is off",
        );
    }
    Ok(())
}

/// Whether `signature`, in base64, is the user's signature of the text. The comparison takes constant time.
pub(super) fn has_signed(user: &User, text: &[u8], signature: &str) -> bool {
    let hmac = Hmac::<Sha1>::new_from_slice(user.secret().as_bytes()).expect("HMAC takes a key of any length");
    let claimed = BASE64_STANDARD.decode(signature);
    claimed.is_ok_and(|claimed| hmac.chain_update(text).verify_slice(&claimed).is_ok())
}

impl<'a> Claim<'a> {
    fn from_header(request: &'a Request, authorization: &'a str, now_ms: u64) -> Result<Self> {
        if request.has(SIGV2_KEY_PARAMETER) || request.has("X-Amz-Algorithm") {
            return Code::InvalidArgument.fail("Only one authorization mechanism is allowed");
        }
        let Some((access_key, signature)) = authorization[SIGV2_SCHEME.len()..].rsplit_once(':') else {
            return Code::InvalidArgument.fail("The authorization header must be of the form AWS ACCESS-KEY:SIGNATURE");
        };
        let (date, date_line) = match request.header("x-amz-date") {
            // That header has a line of its own.
            Some(date) => (date, ""),
            None => {
                let date = request.header("date").unwrap_or_default();
                (date, date)
            }
        };
        check_skew(
            time::parse_http_date(date).or_else(|| time::parse_amz_date(date)),
            now_ms,
        )?;
        Ok(Self {
            access_key,
            signature,
            date_line,
        })
    }

    fn from_query(request: &'a Request, now_ms: u64) -> Result<Self> {
        let fields = [SIGV2_KEY_PARAMETER, "Signature", "Expires"].map(|name| request.parameter(name));
        let [Some(access_key), Some(signature), Some(expires)] = fields else {
            return Code::AccessDenied
                .fail("A URL of SigV2 needs the parameters AWSAccessKeyId, Signature and Expires");
        };
        let expiry_ms = request.number("Expires")?.unwrap_or(0).saturating_mul(1000);
        if now_ms >= expiry_ms {
            return Code::AccessDenied.fail("Request has expired");
        }
        // The URL does not say when it was signed, so the limit counts from now.
        if expiry_ms - now_ms > LIFETIME_MAX_SECONDS.unsigned_abs() * 1000 + SKEW_MAX_MS {
            return Code::AuthorizationQueryParametersError
                .fail(format!("Expires may be at most {LIFETIME_MAX_SECONDS} seconds ahead"));
        }
        Ok(Self {
            access_key,
            signature,
            date_line: expires,
        })
    }
}

fn refuse_what_needs_sigv4(request: &Request) -> Result<()> {
    let parameters = request.query.iter().map(|(name, _)| name.as_str());
    for name in request.headers.keys().map(HeaderName::as_str).chain(parameters) {
        let is_among = |headers: &[&str]| headers.iter().any(|header| header.eq_ignore_ascii_case(name));
        if is_among(&TOKEN_HEADERS) {
            return Code::AccessDenied.fail("A request with an RDMA token must be signed with SigV4");
        }
        if is_among(&NEWER_HEADERS) {
            return Code::AccessDenied.fail(format!("A request with {name} must be signed with SigV4"));
        }
    }
    for (name, value) in &request.query {
        let is_signed = SIGNED_PARAMETERS.contains(&name.as_str());
        if !is_signed && !UNSIGNED_PARAMETERS.contains(&name.as_str()) && !is_signed_header(name) {
            return Code::AccessDenied.fail(format!("SigV2 does not sign the parameter {name:.100}, so use SigV4"));
        }
        if is_signed && reads_as_two_parameters(value) {
            return Code::AccessDenied.fail(format!(
                "SigV2 cannot tell where the value of {name} ends, so use SigV4"
            ));
        }
    }
    Ok(())
}

/// SigV2 signs values without their escapes, so one could hide the parameter that was signed after it.
fn reads_as_two_parameters(value: &str) -> bool {
    let mut later_parts = value.split('&').skip(1);
    later_parts.any(|part| SIGNED_PARAMETERS.contains(&part.split_once('=').map_or(part, |(name, _)| name)))
}

fn is_signed_header(name: &str) -> bool {
    is_amz(name) || SIGV2_HEADERS.contains(&name)
}

/// The signed headers as they will be once the request has adopted its parameters.
fn signed_headers(request: &Request) -> Result<SignedHeaders> {
    let mut headers = SignedHeaders::new();
    for name in request.headers.keys().filter(|name| is_signed_header(name.as_str())) {
        let lines = request.headers.get_all(name);
        let values: Vec<&[u8]> = lines.iter().map(HeaderValue::as_bytes).collect();
        headers.insert(name.as_str().into(), values.join(&b','));
    }
    for (name, value) in request.query.iter().filter(|(name, _)| is_signed_header(name)) {
        // With a colon in its name or a line break in its value, one parameter could stand for two signed lines.
        let (Ok(header), Ok(_)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) else {
            return Code::InvalidArgument.fail(format!("The parameter {name:.100} is not a valid header"));
        };
        headers
            .entry(header.as_str().into())
            .or_insert_with(|| value.trim_ascii().into());
    }
    Ok(headers)
}

/// The ways in which clients write `/BUCKET/KEY`. The first is the usual one.
fn signed_paths(request: &Request) -> Vec<String> {
    let bucket = utf8_percent_encode(&request.bucket, ESCAPED_IN_PATH);
    if request.bucket.is_empty() {
        return vec!["/".into()];
    }
    if request.key.is_empty() {
        return vec![format!("/{bucket}/"), format!("/{bucket}")];
    }
    let sent = request.uri.path();
    let is_bucket_in_host = request.path.strip_prefix('/') == Some(&request.key);
    let as_sent = if is_bucket_in_host {
        format!("/{bucket}{sent}")
    } else {
        sent.into()
    };
    let standard = format!("/{bucket}/{}", utf8_percent_encode(&request.key, ESCAPED_IN_PATH));
    vec![as_sent, standard]
}

fn string_to_sign(request: &Request, claim: &Claim, headers: &SignedHeaders, path: &str) -> Vec<u8> {
    let mut lines: Vec<Vec<u8>> = vec![request.method.as_str().into()];
    lines.extend(SIGV2_HEADERS.map(|name| headers.get(name).cloned().unwrap_or_default()));
    lines.push(claim.date_line.into());
    for (name, value) in headers.iter().filter(|(name, _)| is_amz(name)) {
        lines.push([name.as_bytes(), b":", value].concat());
    }
    lines.push(resource(request, path).into());
    lines.join(&b'\n')
}

fn resource(request: &Request, path: &str) -> String {
    let parameters = request.query.iter();
    let mut signed: Vec<_> = parameters
        .filter(|(name, _)| SIGNED_PARAMETERS.contains(&name.as_str()))
        .collect();
    // Of two with one name the first counts, so their order is signed too.
    signed.sort_by_key(|(name, _)| name);

    let mut resource = path.to_owned();
    for (index, (name, value)) in signed.into_iter().enumerate() {
        resource.extend([if index == 0 { "?" } else { "&" }, name]);
        if !value.is_empty() {
            resource.extend(["=", value]);
        }
    }
    resource
}

fn payload_mode(headers: &SignedHeaders) -> Result<PayloadMode> {
    match headers.get(PAYLOAD_HEADER) {
        Some(name) => PayloadMode::without_signed_chunks(&String::from_utf8_lossy(name)),
        // Over TLS, boto3 sends a trailer and names no mode.
        None if headers.contains_key("x-amz-trailer") => PayloadMode::without_signed_chunks(UNSIGNED_TRAILER),
        None => PayloadMode::without_signed_chunks(UNSIGNED_PAYLOAD),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::auth::{UserConfig, Users};

    const NOW_MS: u64 = 1_790_000_000_000;
    const SIGNATURE: &str = "AWSAccessKeyId=key&Expires=1790000060&Signature=";

    /// The verdict on a PUT whose URL has the signature of `signed`, which is what follows the line with the time.
    fn verdict(signed: &str, uri: &str, headers: &[(&str, &str)], now_ms: u64) -> Result<(), Code> {
        let hmac = Hmac::<Sha1>::new_from_slice(b"secret").unwrap();
        let signature = hmac.chain_update(format!("PUT\n\n\n1790000060\n{signed}")).finalize();
        let signature = BASE64_STANDARD.encode(signature.into_bytes()).replace('+', "%2B");
        let mut builder = http::Request::put(format!("{uri}&{SIGNATURE}{signature}"));
        for (name, value) in headers {
            builder = builder.header(*name, *value);
        }
        let request = Request::parse(builder.body(()).unwrap().into_parts().0, "").unwrap();

        let mut users = Users::default();
        let user: UserConfig =
            serde_json::from_str(r#"{"name":"one","access_key":"key","secret_key":"secret"}"#).unwrap();
        users.add(user).unwrap();
        verify(&request, &Terms::usual(&users, &Default::default(), now_ms))
            .map(drop)
            .map_err(|error| error.code)
    }

    #[test]
    fn a_url_lasts_until_it_expires_and_at_most_a_week() {
        assert_eq!(verdict("/b/k", "/b/k?", &[], NOW_MS + 59_999), Ok(()));
        assert_eq!(verdict("/b/k", "/b/k?", &[], NOW_MS + 60_000), Err(Code::AccessDenied));
        let week_ms = 7 * 86_400_000;
        assert_eq!(verdict("/b/k", "/b/k?", &[], NOW_MS - week_ms), Ok(()));
        let too_early = verdict("/b/k", "/b/k?", &[], NOW_MS - week_ms - SKEW_MAX_MS);
        assert_eq!(too_early, Err(Code::AuthorizationQueryParametersError));
    }

    #[test]
    fn the_host_is_not_signed_and_cannot_name_another_object() {
        assert_eq!(verdict("/b/k", "/k?", &[("host", "b.localhost")], NOW_MS), Ok(()));
        for (uri, host) in [
            ("/b/k?", "c.localhost"),
            ("/b/k?", "b.localhost"),
            ("/k?", "c.localhost"),
        ] {
            let verdict = verdict("/b/k", uri, &[("host", host)], NOW_MS);
            assert_eq!(verdict, Err(Code::SignatureDoesNotMatch), "{host}{uri}");
        }
    }

    #[test]
    fn a_parameter_cannot_swallow_another() {
        let signed = "x-amz-date:1\nx-amz-tagging:a=b\n/b/k?partNumber=1&uploadId=u";
        let whole = "/b/k?uploadId=u&partNumber=1&X-Amz-Date=1&x-amz-tagging=a%3Db";
        assert_eq!(verdict(signed, whole, &[], NOW_MS), Ok(()));
        let merged = whole.replace("&x-amz-tagging=", "%0Ax-amz-tagging:");
        assert_eq!(verdict(signed, &merged, &[], NOW_MS), Err(Code::InvalidArgument));
        assert_eq!(
            verdict("/b/k?acl", "/b/k%3Facl?", &[], NOW_MS),
            Err(Code::SignatureDoesNotMatch)
        );
    }
}
