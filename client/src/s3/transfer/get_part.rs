//! One request that downloads into a window: by token where the server takes one, and else in the body.

use kantele_token::receipt;

use super::digest::{scope_of_check, unchecked_bytes};
use super::offer::{Moved, offer_window};
use super::report::Report;
use super::tokens::Delivery;
use crate::s3::error::Error;
use crate::s3::http::{S3Request, S3Response, with_retries};
use crate::s3::memory::SpanMut;

/// Fills the window, which is not empty, from `offset` of the object on, or as far as the object goes.
///
/// The report's `bytes` have been checked to be exactly that many, whatever the server has answered.
pub fn get_part(window: &mut SpanMut<'_>, request: S3Request, offset: u64) -> Result<Report, Error> {
    let window_bytes = window.len() as u64;
    assert!(window_bytes > 0);
    let last = offset.checked_add(window_bytes - 1).ok_or(Error::BadRange)?;
    let request = request.header("range", format!("bytes={offset}-{last}"));
    let link = window.as_span().link();
    let check = scope_of_check(link, window.as_span().gpu().is_some());

    let mut report = Report::default();
    let response = match offer_window(window.as_span(), &request, check)? {
        Delivery::ByWindow(Moved { response, bytes }) => {
            report.bytes = bytes as u64;
            // Only a Kantele target sends a digest.
            let compared = check.filter(|_| response.header(receipt::RESPONSE_HEADER).is_some());
            report.unchecked_bytes = unchecked_bytes(link, compared, report.bytes);
            response
        }
        Delivery::NeedsBody {
            fallback_reason,
            response,
        } => {
            let (response, bytes) = receive_in_body(window, &request, response)?;
            report.bytes = bytes as u64;
            report.fallback = fallback_reason;
            response
        }
    };

    let wrong_range = || Error::Protocol("it moved another range than was asked for");
    report.object_bytes = object_bytes(&response, offset).ok_or_else(wrong_range)?;
    let bytes_from_offset = report.object_bytes.checked_sub(offset).ok_or_else(wrong_range)?;
    if report.bytes != bytes_from_offset.min(window_bytes) {
        return Err(wrong_range());
    }
    report.etag = response.header("etag").unwrap_or_default().into();
    Ok(report)
}

/// The object's size, from `Content-Range: bytes FIRST-LAST/SIZE`. `None` unless FIRST is `offset`.
fn object_bytes(response: &S3Response<'_>, offset: u64) -> Option<u64> {
    let content_range = response.header("content-range")?;
    let after_first = content_range.strip_prefix(&format!("bytes {offset}-"))?;
    let (_last, size) = after_first.split_once('/')?;
    size.parse().ok()
}

/// Gets the range in an HTTP body, and returns the response with the body's length.
///
/// A server that has ignored the token has sent the data already, in `declining_response`.
fn receive_in_body<'a>(
    window: &mut SpanMut<'a>,
    request: &S3Request,
    declining_response: Option<S3Response<'a>>,
) -> Result<(S3Response<'a>, usize), Error> {
    let http = &window.as_span().link().http;
    let has_data = |response: &S3Response<'_>| response.content_length().is_some_and(|length| length > 0);
    let mut unread_response = declining_response.filter(has_data);
    with_retries(|| {
        let mut response = match unread_response.take() {
            Some(response) => response,
            None => http.send_once(request, &[])?,
        };
        let bytes = read_body(window, &mut response)?;
        Ok((response, bytes))
    })
}

fn read_body(window: &mut SpanMut<'_>, response: &mut S3Response<'_>) -> Result<usize, Error> {
    if let Some(on_host) = window.on_host() {
        return response.read_into(on_host);
    }
    let mut copy = vec![0; window.len()];
    let bytes = response.read_into(&mut copy)?;
    window.write(&copy[..bytes])?;
    Ok(bytes)
}
