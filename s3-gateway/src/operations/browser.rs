//! Refusing what only a browser sends: a preflight, and an upload by form. Neither has a signature in its head, so the
//! usual answer would blame the lack of one.
//!
//! A form's own signature and policy are checked before it is refused, so that a wrong one still gets S3's 403.

use std::time::Duration;

use http::Method;
use hyper::body::Incoming;
use kantele_runtime::timeout;

use crate::protocol::auth::{PayloadMode, Terms, verify_form};
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::form::{self, FIELD_BYTES_MAX, Fields};
use crate::protocol::request::Request;
use crate::transport::body::RequestBody;

pub const NO_FORMS: &str = "Uploads by HTML form are not supported";

/// What S3 says to a preflight for a bucket without CORS rules.
pub fn refuse_preflight(request: &Request) -> Result<()> {
    if request.method != Method::OPTIONS {
        return Ok(());
    }
    if request.header("origin").is_none() {
        return Code::BadRequest.fail("Insufficient information. Origin request header needed.");
    }
    Code::AccessForbidden.fail("CORSResponse: CORS is not enabled for this bucket. This target does not support CORS")
}

/// The boundary of the request's form, if the request is an upload by form.
pub fn form_boundary(request: &Request) -> Option<&str> {
    let is_post_to_bucket = request.method == Method::POST && !request.bucket.is_empty() && request.key.is_empty();
    if !is_post_to_bucket || !request.query.is_empty() {
        return None;
    }
    form::boundary_in(request.header("content-type")?)
}

/// The answer to an upload by form. As with any request, a fault in its signature is told before the missing feature.
pub async fn form_refusal(
    request: &Request,
    boundary: &str,
    incoming: &mut Incoming,
    terms: &Terms<'_>,
    idle_timeout: Duration,
) -> S3Error {
    // Nobody has vouched for the request yet, so one time-out covers all of its fields.
    let reading = timeout(idle_timeout, read_fields(request, boundary, incoming, idle_timeout));
    // A form without a policy claims no signature that could be at fault.
    if let Ok(Some(fields)) = reading.await
        && fields.contains_key("policy")
        && let Err(fault) = verify_form(fields, &request.bucket, terms)
    {
        return fault.and(format_args!("{NO_FORMS} in any case"));
    }
    Code::NotImplemented.because(NO_FORMS)
}

async fn read_fields(
    request: &Request,
    boundary: &str,
    incoming: &mut Incoming,
    idle_timeout: Duration,
) -> Option<Fields> {
    let mut body = RequestBody::new(request, incoming, PayloadMode::Unsigned, idle_timeout).ok()?;
    let mut start = Vec::new();
    while start.len() < FIELD_BYTES_MAX
        && let Some(bytes) = body.next().await.ok()?
    {
        start.extend_from_slice(&bytes[..bytes.len().min(FIELD_BYTES_MAX - start.len())]);
    }
    form::fields_in(&start, boundary)
}
