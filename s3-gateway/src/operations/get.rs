//! GetObject and HeadObject.

use std::ops::Range;

use http::{Method, StatusCode};
use kantele_runtime::Device;
use kantele_store::Object;

use super::{conditions, description, multipart};
use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::checksum::Checksum;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;
use crate::protocol::{range, time};
use crate::transport::window::{self as rdma, Offer};

struct Selection {
    /// `None` for the whole object.
    range: Option<Range<u64>>,
    /// Of exactly the selected bytes, where one is known.
    checksum: Option<Checksum>,
}

fn select(request: &Request, object: &Object, metadata: &Metadata) -> Result<Selection> {
    let size = object.content.bytes();
    if let Some(number) = multipart::part_number(request)? {
        if request.headers.contains_key("range") {
            return Code::InvalidRequest.fail("Cannot specify both Range header and partNumber query parameter");
        }
        let index = usize::from(number - 1);
        let range = object
            .content
            .part_ranges()
            .nth(index)
            .ok_or(Code::InvalidPartNumber.because("The object has no such part"))?;
        let checksum = if object.content.is_joined() {
            metadata.part_checksum(index)
        } else {
            metadata.checksum.clone()
        };
        return Ok(Selection {
            range: Some(range).filter(|_| size > 0),
            checksum,
        });
    }
    let header = request
        .header("range")
        .filter(|_| conditions::range_applies(request, object));
    let range = header
        .map(|header| range::for_read(header, size))
        .transpose()?
        .flatten();
    Ok(Selection {
        checksum: metadata
            .checksum
            .clone()
            .filter(|_| range.as_ref().is_none_or(|range| *range == (0..size))),
        range,
    })
}

pub async fn object<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let (request, (object, metadata)) = (context.request, context.object(Access::Read)?);
    let is_modified = conditions::check_read(request, "", &object)?;
    let validators = |status| {
        Response::new(status)
            .with_optional("etag", metadata.etag)
            .with("last-modified", time::http_date(object.modified_ms()))
    };
    if !is_modified {
        return Ok(validators(StatusCode::NOT_MODIFIED));
    }

    let (Selection { range, checksum }, size) = (select(request, &object, &metadata)?, object.content.bytes());
    // A part can be empty, and then has no range that a header could name.
    let named = range.as_ref().filter(|range| !range.is_empty());
    let response = validators(if named.is_some() {
        StatusCode::PARTIAL_CONTENT
    } else {
        StatusCode::OK
    })
    .with("accept-ranges", "bytes")
    .with_optional(
        "content-range",
        named.map(|range| format!("bytes {}-{}/{size}", range.start, range.end - 1)),
    )
    .with_optional(
        "x-amz-mp-parts-count",
        (request.has("partNumber") && object.content.is_joined()).then(|| object.content.part_ranges().count()),
    );
    let mut response = description::with_stored_headers(response, &metadata, request)?;
    let checksum = checksum.filter(|_| request.header_is("x-amz-checksum-mode", "ENABLED"));
    let with_checksum = |response| {
        let kind = checksum.as_ref().and(metadata.checksum.as_ref()).map(Checksum::kind);
        description::with_checksum(response, checksum.as_ref()).with_optional("x-amz-checksum-type", kind)
    };

    let (is_ranged, range) = (range.is_some(), range.unwrap_or(0..size));
    let length = range.end - range.start;
    if request.method == Method::HEAD {
        return Ok(with_checksum(response).with("content-length", length));
    }
    if let Some(offer) = Offer::of(request, context.body.length)? {
        match rdma::send(context, &offer, &object.content, range.clone(), is_ranged).await? {
            // With no checksum: SDKs would compare it with the empty body.
            Ok(sent) => return Ok(sent.confirm(&offer, response)),
            Err(declined) => response = declined.refuse_download(response)?,
        }
    }
    let response = with_checksum(response).with("content-length", length);
    Ok(response
        .with_content(&context.local, object.content, range, context.connection.clone())
        .await?)
}
