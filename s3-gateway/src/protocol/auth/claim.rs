//! What a request says about its own signature, in its `Authorization` header or in a presigned URL.

use std::borrow::Cow;

use http::HeaderName;
use smallvec::SmallVec;

use crate::protocol::error::{Code, Result};
use crate::protocol::request::{Request, STATUS_ONLY_HEADER, is_amz};
use crate::protocol::time;

pub(super) const ALGORITHM: &str = "AWS4-HMAC-SHA256";
pub(super) const UNSIGNED_PAYLOAD: &str = "UNSIGNED-PAYLOAD";
/// How far a request's time may be from ours.
pub(super) const SKEW_MAX_MS: u64 = 15 * 60 * 1000;
/// How long a presigned URL may last.
pub(super) const LIFETIME_MAX_SECONDS: i64 = 7 * 24 * 3600;
pub(super) const PAYLOAD_HEADER: &str = "x-amz-content-sha256";
/// A date starts with its day, as `YYYYMMDD`.
const DAY_DIGITS: usize = 8;
/// So many signed headers take no allocation.
const SIGNED_HEADERS_USUAL: usize = 12;
/// Twice the headers that a request may have. The rest of a longer list is taken for one name, and so fails to match.
const SIGNED_HEADERS_MAX: usize = 512;

/// The fields of a request's signature. The date has been checked against the clock, and nothing else has been checked.
pub(super) struct Claim<'a> {
    /// `ACCESS-KEY/DAY/REGION/s3/aws4_request`.
    credential: &'a str,
    /// The names of the headers that the signature covers, with semicolons between them.
    pub signed_headers: &'a str,
    /// The same names, one by one.
    pub signed_names: SmallVec<[&'a str; SIGNED_HEADERS_USUAL]>,
    /// In hex.
    pub signature: &'a str,
    /// `YYYYMMDDTHHMMSSZ`.
    pub date: Cow<'a, str>,
    /// The body's SHA-256 in hex, or the name of another payload mode.
    pub payload: &'a str,
    pub is_presigned: bool,
}

/// The two halves of a claim's credential.
pub(super) struct Credential<'a> {
    pub access_key: &'a str,
    /// `DAY/REGION/s3/aws4_request`.
    pub scope: &'a str,
}

impl<'a> Claim<'a> {
    /// Finds the request's one claim, and refuses a claim that is not valid at `now_ms`.
    pub fn of(request: &'a Request, now_ms: u64) -> Result<Self> {
        let is_presigned = request.has("X-Amz-Algorithm");
        match request.header("authorization") {
            Some(_) if is_presigned => Code::InvalidArgument.fail("Only one authorization mechanism is allowed"),
            Some(authorization) => Self::from_header(request, authorization, now_ms),
            None if is_presigned => Self::from_query(request, now_ms),
            None => Code::AccessDenied.fail("Anonymous access is not allowed"),
        }
    }

    fn from_header(request: &'a Request, authorization: &'a str, now_ms: u64) -> Result<Self> {
        let Some(fields) = authorization.strip_prefix(ALGORITHM) else {
            return refuse_mechanism();
        };
        let date = date_in_headers(request).unwrap_or_default();
        check_skew(time::parse_amz_date(&date), now_ms)?;
        let [credential, signed_headers, signature] =
            authorization_fields(fields, ["Credential", "SignedHeaders", "Signature"])?;
        let Some(payload) = request.header(PAYLOAD_HEADER) else {
            return Code::InvalidRequest.fail("Missing required header for this request: x-amz-content-sha256");
        };
        Ok(Self {
            credential,
            signed_headers,
            signed_names: signed_headers.splitn(SIGNED_HEADERS_MAX, ';').collect(),
            signature,
            date,
            payload,
            is_presigned: false,
        })
    }

    fn from_query(request: &'a Request, now_ms: u64) -> Result<Self> {
        if query_field(request, "X-Amz-Algorithm")? != ALGORITHM {
            return refuse_mechanism();
        }
        let date = query_field(request, "X-Amz-Date")?;
        let Some(signed_ms) = time::parse_amz_date(date) else {
            return refuse_parameter("X-Amz-Date");
        };
        let Ok(lifetime_seconds) = query_field(request, "X-Amz-Expires")?.parse() else {
            return refuse_parameter("X-Amz-Expires");
        };
        check_lifetime(signed_ms, lifetime_seconds, now_ms)?;
        let payload = request
            .parameter("X-Amz-Content-Sha256")
            .or(request.header(PAYLOAD_HEADER));
        let credential = query_field(request, "X-Amz-Credential")?;
        let signed_headers = query_field(request, "X-Amz-SignedHeaders")?;
        Ok(Self {
            credential,
            signed_headers,
            signed_names: signed_headers.splitn(SIGNED_HEADERS_MAX, ';').collect(),
            signature: query_field(request, "X-Amz-Signature")?,
            date: date.into(),
            payload: payload.unwrap_or(UNSIGNED_PAYLOAD),
            is_presigned: true,
        })
    }

    /// The claim's credential, if it is for S3, the claim's day and `required_region`. An empty region accepts any.
    pub fn credential(&self, required_region: &str) -> Result<Credential<'a>> {
        let code = if self.is_presigned {
            Code::AuthorizationQueryParametersError
        } else {
            Code::AuthorizationHeaderMalformed
        };
        let (access_key, scope) = self.credential.split_once('/').unwrap_or_default();
        let Some(region) = region_in(scope, &self.date[..DAY_DIGITS]) else {
            return code.fail(
                "The credential must be of the form ACCESS-KEY/DAY/REGION/s3/aws4_request, for the day of the request",
            );
        };
        if !required_region.is_empty() && region != required_region {
            let error = code
                .because(format!("The region '{region}' is wrong; expecting '{required_region}'"))
                .with_header("x-amz-bucket-region", required_region)
                .with_detail("Region", required_region);
            return Err(error);
        }
        Ok(Credential { access_key, scope })
    }

    /// Refuses a list of signed headers that is out of order, or that leaves out a header that matters.
    pub fn check_signed_headers(&self, request: &Request) -> Result<()> {
        // Each name is looked up and hashed, so a long list of repeats would cost far more than it takes to send.
        if !self.signed_names.is_sorted_by(|before, after| before < after) {
            return Code::AuthorizationHeaderMalformed.fail("The signed headers must be sorted, and none repeated");
        }
        let sent_names = request.headers.keys().map(HeaderName::as_str);
        for name in sent_names.filter(|name| must_be_signed(name)).chain(["host"]) {
            if !self.signed_names.contains(&name) {
                return Code::AccessDenied.fail(format!(
                    "There were headers present in the request which were not signed: {name}"
                ));
            }
        }
        Ok(())
    }
}

/// The region in a scope, if that has the form `DAY/REGION/s3/aws4_request` for this day.
fn region_in<'a>(scope: &'a str, day: &str) -> Option<&'a str> {
    let after_day = scope.strip_prefix(day)?.strip_prefix('/')?;
    let region = after_day.strip_suffix("/s3/aws4_request")?;
    (!region.contains('/')).then_some(region)
}

/// Whether the signature must cover a header. Whoever could add one of these to a signed request could turn the request
/// into a copy, or aim its RDMA.
fn must_be_signed(header: &str) -> bool {
    // The payload's hash is part of the signature whether or not its header is.
    (is_amz(header) && header != PAYLOAD_HEADER) || header == STATUS_ONLY_HEADER
}

/// The time of a request that is signed in a header, as `YYYYMMDDTHHMMSSZ`.
fn date_in_headers(request: &Request) -> Option<Cow<'_, str>> {
    if let Some(date) = request.header("x-amz-date") {
        return Some(date.into());
    }
    let ms = time::parse_http_date(request.header("date")?)?;
    Some(time::amz_date(ms).into())
}

/// Refuses a request that is signed in a header, unless its date is close to `now_ms`.
pub(super) fn check_skew(signed_ms: Option<u64>, now_ms: u64) -> Result<()> {
    let Some(signed_ms) = signed_ms else {
        return Code::AccessDenied.fail("A valid x-amz-date or Date header is required");
    };
    if signed_ms.abs_diff(now_ms) > SKEW_MAX_MS {
        let now = time::amz_date(now_ms);
        return Code::RequestTimeTooSkewed.fail(format!("The request's time is more than 15 minutes from {now}"));
    }
    Ok(())
}

/// Refuses a presigned URL outside the time for which it was signed.
fn check_lifetime(signed_ms: u64, lifetime_seconds: i64, now_ms: u64) -> Result<()> {
    if lifetime_seconds > LIFETIME_MAX_SECONDS {
        return Code::AuthorizationQueryParametersError
            .fail(format!("X-Amz-Expires may be at most {LIFETIME_MAX_SECONDS}"));
    }
    let expiry_ms = signed_ms.saturating_add_signed(lifetime_seconds.saturating_mul(1000));
    if now_ms >= expiry_ms {
        return Code::AccessDenied.fail("Request has expired");
    }
    if signed_ms > now_ms + SKEW_MAX_MS {
        return Code::AccessDenied.fail("Request is not valid yet");
    }
    Ok(())
}

/// The first value for each of these names among the `NAME=VALUE` fields of an `Authorization` header.
fn authorization_fields<'a, const N: usize>(fields: &'a str, names: [&str; N]) -> Result<[&'a str; N]> {
    let mut values = [None; N];
    for field in fields.split(',').map(str::trim) {
        for (name, value) in names.iter().zip(&mut values) {
            *value = value.or_else(|| field.strip_prefix(name)?.strip_prefix('='));
        }
    }
    if let Some(missing) = values.iter().position(Option::is_none) {
        return Code::AuthorizationHeaderMalformed.fail(format!("The authorization header has no {}", names[missing]));
    }
    Ok(values.map(Option::unwrap_or_default))
}

/// The value of a parameter that every presigned URL has.
fn query_field<'a>(request: &'a Request, name: &str) -> Result<&'a str> {
    match request.parameter(name) {
        Some(value) => Ok(value),
        None => refuse_parameter(name),
    }
}

fn refuse_parameter<T>(name: &str) -> Result<T> {
    Code::AuthorizationQueryParametersError.fail(format!("{name} is missing or not valid"))
}

fn refuse_mechanism<T>() -> Result<T> {
    Code::InvalidRequest
        .fail("The authorization mechanism you have provided is not supported. Please use AWS4-HMAC-SHA256.")
}
