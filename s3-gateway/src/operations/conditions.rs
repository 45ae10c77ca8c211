//! Conditional reads and writes.

use kantele_store::{Condition, Object};

use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::metadata::Etag;
use crate::protocol::request::Request;
use crate::protocol::time::parse_http_date;

/// Returns false where a read is to be answered with 304. A condition on the ETag overrides its twin on the date.
/// `prefix` is what the headers' names start with.
pub fn check_read(request: &Request, prefix: &str, object: &Object) -> Result<bool> {
    let header = |name| {
        if prefix.is_empty() {
            request.header(name)
        } else {
            request.header(&format!("{prefix}{name}"))
        }
    };
    let matches = |name| header(name).map(|list| Etag::of(object.attributes()).is_in(list));
    let changed_since = |name| {
        header(name)
            .and_then(parse_http_date)
            .map(|ms| object.modified_ms() / 1000 > ms / 1000)
    };
    if matches("if-match").or_else(|| changed_since("if-unmodified-since").map(|changed| !changed)) == Some(false) {
        return Err(S3Error::precondition_failed());
    }
    Ok(matches("if-none-match")
        .map(|matches| !matches)
        .or_else(|| changed_since("if-modified-since"))
        .unwrap_or(true))
}

/// Whether a range is still wanted, or the whole object because it has changed.
pub fn range_applies(request: &Request, object: &Object) -> bool {
    request
        .header("if-range")
        .is_none_or(|validator| match parse_http_date(validator) {
            Some(ms) => object.modified_ms() / 1000 == ms / 1000,
            None => !validator.starts_with("W/") && Etag::of(object.attributes()).is_in(validator),
        })
}

pub fn for_write(request: &Request) -> Condition {
    let [required, forbidden] = ["if-match", "if-none-match"].map(|name| request.header(name).map(str::to_owned));
    required.as_ref().or(forbidden.as_ref())?;
    Some(Box::new(move |object| {
        let is_in = |list: &String| object.is_some_and(|object| Etag::of(object.attributes()).is_in(list));
        required.as_ref().is_none_or(is_in) && !forbidden.as_ref().is_some_and(is_in)
    }))
}

/// Spares a client the upload of a body that would be refused. The commit decides again.
pub fn check_early(condition: &Condition, current: Option<Object>) -> Result<()> {
    match condition {
        Some(holds) if !holds(current.as_ref()) => Err(kantele_store::Error::ConditionFailed {
            object_exists: current.is_some(),
        }
        .into()),
        _ => Ok(()),
    }
}

/// Deleting what is not there succeeds, whatever the condition.
pub fn for_delete(etag: Option<String>, size: Option<u64>, modified: Option<&str>) -> Result<Condition> {
    let parse = |text: &str| {
        parse_http_date(text).or_else(|| text.parse::<jiff::Timestamp>().ok()?.as_millisecond().try_into().ok())
    };
    let modified_ms = modified
        .map(|text| parse(text).ok_or(Code::InvalidArgument.because("The time to match is not a date")))
        .transpose()?;
    if etag.is_none() && size.is_none() && modified_ms.is_none() {
        return Ok(None);
    }
    Ok(Some(Box::new(move |object| {
        object.is_none_or(|object| {
            etag.as_ref()
                .is_none_or(|list| Etag::of(object.attributes()).is_in(list))
                && size.is_none_or(|size| size == object.content.bytes())
                && modified_ms.is_none_or(|ms| ms / 1000 == object.modified_ms() / 1000)
        })
    })))
}
