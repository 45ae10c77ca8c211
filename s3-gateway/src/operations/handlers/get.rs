//! GetObject and HeadObject.

use std::ops::Range;

use http::header::{ACCEPT_RANGES, LAST_MODIFIED};
use http::{HeaderValue, StatusCode};
use kantele_runtime::Device;
use kantele_store::Object;

use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::conditions::{self, Freshness};
use crate::operations::rules::expiration::with_expiration_of;
use crate::operations::rules::{description, uploads};
use crate::protocol::checksum::Checksum;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;
use crate::protocol::{range, time};
use crate::transport::Sink;
use crate::transport::body::RequestBody;
use crate::transport::window::Failure;

pub async fn object<D: Device>(
    context: &Context<'_, D>,
    body: &RequestBody<'_>,
    bucket: &AuthorisedBucket,
    object: Object,
) -> Result<Response, Failure> {
    let request = context.request;
    let metadata = Metadata::decode_summary(object.attributes())?;
    if let Some(response) = not_modified(request, &object, &metadata)? {
        return Ok(response);
    }
    let selection = Selection::of(request, &object, &metadata)?;
    let mut response = describe(context, bucket, &object, &metadata, &selection)?;

    let sink = Sink::negotiate(request, body.length)?;
    let delivery = sink.send(context, object, selection.range.clone()).await?;
    // A payload in a window gets no checksum: SDKs would compare it with the empty body.
    if delivery.is_in_body() {
        response = selection.with_checksum(response, &metadata);
    }
    Ok(delivery.add_to(context, response))
}

/// Answers as a GET would, without the payload. A token is ignored.
pub fn head<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket, object: &Object) -> Result<Response> {
    let request = context.request;
    let metadata = Metadata::decode_summary(object.attributes())?;
    if let Some(response) = not_modified(request, object, &metadata)? {
        return Ok(response);
    }
    let selection = Selection::of(request, object, &metadata)?;
    let response = describe(context, bucket, object, &metadata, &selection)?;
    let length = match &selection.range {
        Some(range) => range.end - range.start,
        None => object.content.bytes(),
    };
    let response = selection.with_checksum(response, &metadata);
    Ok(response.with("content-length", length))
}

/// Checks the request's conditions, and returns the answer if the client has the object already.
fn not_modified(request: &Request, object: &Object, metadata: &Metadata) -> Result<Option<Response>> {
    match conditions::check_read(request, &conditions::ON_OBJECT, object)? {
        Freshness::Modified => Ok(None),
        Freshness::NotModified => Ok(Some(with_validators(StatusCode::NOT_MODIFIED, object, metadata))),
    }
}

fn with_validators(status: StatusCode, object: &Object, metadata: &Metadata) -> Response {
    Response::new(status)
        .with_optional("etag", metadata.etag)
        .with_text(LAST_MODIFIED, &time::http_date(object.modified_ms()))
}

/// The response's status, and the headers that do not depend on how the payload travels.
fn describe<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    object: &Object,
    metadata: &Metadata,
    selection: &Selection,
) -> Result<Response> {
    let request = context.request;
    let mut response = match &selection.range {
        // A part can be empty, and then has no range that a header could name.
        Some(range) if !range.is_empty() => {
            let first = range.start;
            let last = range.end - 1;
            let size = object.content.bytes();
            with_validators(StatusCode::PARTIAL_CONTENT, object, metadata)
                .with("content-range", format_args!("bytes {first}-{last}/{size}"))
        }
        _ => with_validators(StatusCode::OK, object, metadata),
    };
    response = response.with_value(ACCEPT_RANGES, const { HeaderValue::from_static("bytes") });
    if metadata.is_multipart() && request.has("partNumber") {
        response = response.with("x-amz-mp-parts-count", object.content.part_count());
    }
    response = with_expiration_of(response, context, bucket, object, metadata);
    description::with_stored_headers(response, metadata, request)
}

/// The bytes of an object that a request asks for.
struct Selection {
    /// `None` for the whole object.
    range: Option<Range<u64>>,
    /// The checksum of exactly those bytes, if one is stored and the request asks for it.
    checksum: Option<Checksum>,
}

impl Selection {
    fn of(request: &Request, object: &Object, metadata: &Metadata) -> Result<Self> {
        let mut selection = match uploads::part_number(request)? {
            Some(number) => Self::of_part(request, object, metadata, number)?,
            None => Self::of_range(request, object, metadata)?,
        };
        if selection.checksum.is_some() && !request.header_is("x-amz-checksum-mode", "ENABLED") {
            selection.checksum = None;
        }
        Ok(selection)
    }

    /// An object that was written whole is its own only part.
    fn of_part(request: &Request, object: &Object, metadata: &Metadata, number: u16) -> Result<Self> {
        if request.headers.contains_key("range") {
            return Code::InvalidRequest.fail("Cannot specify both Range header and partNumber query parameter");
        }
        let index = usize::from(number - 1);
        let range = if metadata.is_multipart() {
            object.content.part_range(index)
        } else {
            (index == 0).then(|| 0..object.content.bytes())
        };
        let Some(range) = range else {
            return Code::InvalidPartNumber.fail("The object has no such part");
        };
        let checksum = if metadata.is_multipart() {
            description::part_checksums(object, metadata, index).next()
        } else {
            metadata.checksum.clone()
        };
        Ok(Self {
            range: (object.content.bytes() > 0).then_some(range),
            checksum,
        })
    }

    fn of_range(request: &Request, object: &Object, metadata: &Metadata) -> Result<Self> {
        let size = object.content.bytes();
        let range = match request.header("range") {
            Some(header) if conditions::range_applies(request, object) => range::for_read(header, size)?,
            _ => None,
        };
        let is_whole = range.as_ref().is_none_or(|range| *range == (0..size));
        let checksum = if is_whole { metadata.checksum.clone() } else { None };
        Ok(Self { range, checksum })
    }

    /// Adds the checksum, if there is one. Its type is the object's, also for a part.
    fn with_checksum(&self, response: Response, metadata: &Metadata) -> Response {
        if self.checksum.is_none() {
            return response;
        }
        let kind = metadata.checksum.as_ref().map(Checksum::kind);
        description::with_checksum(response, self.checksum.as_ref()).with_optional("x-amz-checksum-type", kind)
    }
}
