//! The headers that tell a client when a lifecycle rule will delete its object, or abort its upload.

use kantele_runtime::Device;
use kantele_store::{Bucket, Object, Upload};
use percent_encoding::utf8_percent_encode;

use crate::context::Context;
use crate::http::Response;
use crate::protocol::lifecycle::{self, Rule, Subject};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::ESCAPED_IN_PATH;
use crate::protocol::time;

/// The first time that any of a bucket's rules gives, as an HTTP date, and that rule's id as a header can carry it.
fn earliest<D: Device>(
    context: &Context<'_, D>,
    bucket: &Bucket,
    time_ms_of: impl Fn(&Rule<'_>) -> Option<u64>,
) -> Option<(String, String)> {
    let settings = context.store().snapshot().settings(bucket);
    let rules = lifecycle::decode(settings.fields().rules).flatten();
    let (time_ms, id) = rules.filter_map(|rule| Some((time_ms_of(&rule)?, rule.id))).min()?;
    Some((
        time::http_date(time_ms),
        utf8_percent_encode(id, ESCAPED_IN_PATH).to_string(),
    ))
}

/// Adds `x-amz-expiration`, if a rule expires an object that was written at this time.
pub fn with_expiration<D: Device>(
    response: Response,
    context: &Context<'_, D>,
    bucket: &Bucket,
    subject: &Subject<'_>,
    written_ms: u64,
) -> Response {
    let day = context.settings.lifecycle_day(bucket);
    let written_ms = written_ms.max(bucket.created_ms());
    match earliest(context, bucket, |rule| rule.expiry_ms(subject, written_ms, day)) {
        Some((date, id)) => response.with(
            "x-amz-expiration",
            format_args!("expiry-date=\"{date}\", rule-id=\"{id}\""),
        ),
        None => response,
    }
}

/// As [`with_expiration`], for a stored object and its metadata.
pub fn with_expiration_of<D: Device>(
    response: Response,
    context: &Context<'_, D>,
    bucket: &Bucket,
    object: &Object,
    metadata: &Metadata,
) -> Response {
    let subject = Subject::of(object, &metadata.tags);
    with_expiration(response, context, bucket, &subject, object.modified_ms())
}

/// Adds `x-amz-abort-date` and `x-amz-abort-rule-id`, if a rule aborts the upload.
pub fn with_abort_date<D: Device>(
    response: Response,
    context: &Context<'_, D>,
    bucket: &Bucket,
    upload: &Upload,
) -> Response {
    let day = context.settings.lifecycle_day(bucket);
    let began_ms = upload.created_ms().max(bucket.created_ms());
    match earliest(context, bucket, |rule| rule.abort_ms(upload.key(), began_ms, day)) {
        Some((date, id)) => response.with("x-amz-abort-date", date).with("x-amz-abort-rule-id", id),
        None => response,
    }
}
