//! GetObjectAttributes.

use kantele_runtime::{Device, to_usize};
use kantele_store::Object;

use super::conditions;
use super::listing::PAGE_MAX;
use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;
use crate::protocol::time;
use crate::protocol::xml::Xml;

pub fn get<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let (request, (object, metadata)) = (context.request, context.object(Access::Read)?);
    if !conditions::check_read(request, "", &object)? {
        return Ok(Response::new(http::StatusCode::NOT_MODIFIED));
    }
    let lists = request
        .headers
        .get_all("x-amz-object-attributes")
        .iter()
        .map(|value| value.to_str().unwrap_or("?"));
    let mut names: Vec<String> = lists
        .flat_map(|list| list.split(','))
        .map(|name| name.trim().to_ascii_lowercase())
        .collect();
    names.sort_unstable();
    names.dedup();
    if names.is_empty() {
        return Code::InvalidRequest.fail("The x-amz-object-attributes header is missing");
    }

    let mut document = Xml::new("GetObjectAttributesResponse");
    for name in names {
        match (name.as_str(), &metadata.checksum) {
            ("etag", _) => document.optional("ETag", metadata.etag.map(|etag| etag.unquoted())),
            ("objectsize", _) => document.field("ObjectSize", object.content.bytes()),
            ("storageclass", _) => document.field("StorageClass", "STANDARD"),
            ("checksum", Some(checksum)) => document.element("Checksum", |xml| {
                xml.field(checksum.algorithm.element(), checksum)
                    .field("ChecksumType", checksum.kind())
            }),
            ("objectparts", _) if object.content.is_joined() => parts(&mut document, request, &object, &metadata)?,
            ("checksum" | "objectparts", _) => continue,
            _ => return Code::InvalidArgument.fail(format!("{name} is not an attribute")),
        };
    }
    Ok(Response::xml(&mut document).with("last-modified", time::http_date(object.modified_ms())))
}

fn parts<'a>(document: &'a mut Xml, request: &Request, object: &Object, metadata: &Metadata) -> Result<&'a mut Xml> {
    let limit = request
        .header_number("x-amz-max-parts")?
        .map_or(PAGE_MAX, to_usize)
        .min(PAGE_MAX);
    let marker = request.header_number("x-amz-part-number-marker")?.map_or(0, to_usize);
    let count = object.content.part_ranges().count();
    let end = marker.saturating_add(limit).min(count);
    Ok(document.element("ObjectParts", |xml| {
        xml.field("PartsCount", count)
            .field("PartNumberMarker", marker)
            .field("NextPartNumberMarker", end);
        xml.field("MaxParts", limit).field("IsTruncated", end < count);
        object
            .content
            .part_ranges()
            .enumerate()
            .take(end)
            .skip(marker)
            .fold(xml, |xml, (index, range)| {
                xml.element("Part", |part| {
                    part.field("PartNumber", index + 1)
                        .field("Size", range.end - range.start);
                    metadata.part_checksum(index).iter().fold(part, |part, checksum| {
                        part.field(checksum.algorithm.element(), checksum)
                    })
                })
            })
    }))
}
