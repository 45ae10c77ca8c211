//! GetObjectAttributes.

use std::collections::BTreeSet;
use std::ops::Range;

use http::StatusCode;
use kantele_runtime::{Device, to_usize};
use kantele_store::Object;

use crate::context::Context;
use crate::http::Response;
use crate::operations::rules::conditions::{self, Freshness};
use crate::operations::rules::{description, listing};
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;
use crate::protocol::time;
use crate::protocol::xml::Xml;
use crate::transport::body::{Rows, long_xml_response};

/// The attributes that a request asks for, as far as the object has them.
#[derive(Default)]
struct WantedAttributes {
    checksum: bool,
    etag: bool,
    parts: Option<PartsPage>,
    size: bool,
    storage_class: bool,
}

struct PartsPage {
    /// The number of the last part that the client has seen.
    marker: usize,
    limit: usize,
    /// How many parts the object has.
    count: usize,
}

impl WantedAttributes {
    fn of(request: &Request, object: &Object) -> Result<Self> {
        let mut names = BTreeSet::new();
        for line in request.headers.get_all("x-amz-object-attributes") {
            let list = line.to_str().unwrap_or("?");
            names.extend(list.split(',').map(|name| name.trim().to_ascii_lowercase()));
        }
        if names.is_empty() {
            return Code::InvalidRequest.fail("The x-amz-object-attributes header is missing");
        }
        let mut wanted = Self::default();
        for name in names {
            match name.as_str() {
                "checksum" => wanted.checksum = true,
                "etag" => wanted.etag = true,
                "objectparts" if Metadata::decode_summary(object.attributes())?.is_multipart() => {
                    wanted.parts = Some(PartsPage::of(request, object)?)
                }
                "objectparts" => {}
                "objectsize" => wanted.size = true,
                "storageclass" => wanted.storage_class = true,
                _ => return Code::InvalidArgument.fail(format!("{name} is not an attribute")),
            }
        }
        Ok(wanted)
    }

    /// Writes what comes before the list of parts.
    fn write_start(&self, xml: &mut Xml, metadata: &Metadata) {
        if self.checksum
            && let Some(checksum) = &metadata.checksum
        {
            xml.open("Checksum")
                .field(checksum.algorithm.element(), checksum)
                .field("ChecksumType", checksum.kind())
                .close("Checksum");
        }
        if self.etag {
            xml.optional("ETag", metadata.etag.map(|etag| etag.unquoted()));
        }
        if let Some(page) = &self.parts {
            let end = page.indexes().end;
            xml.open("ObjectParts")
                .field("PartsCount", page.count)
                .field("PartNumberMarker", page.marker)
                .field("NextPartNumberMarker", end)
                .field("MaxParts", page.limit)
                .field("IsTruncated", end < page.count);
        }
    }

    /// Writes what comes behind the list of parts.
    fn write_end(&self, xml: &mut Xml, object: &Object) {
        if self.parts.is_some() {
            xml.close("ObjectParts");
        }
        if self.size {
            xml.field("ObjectSize", object.content.bytes());
        }
        if self.storage_class {
            xml.field("StorageClass", "STANDARD");
        }
    }
}

impl PartsPage {
    fn of(request: &Request, object: &Object) -> Result<Self> {
        let limit = listing::page_size(request.header_number("x-amz-max-parts")?);
        let marker = request.header_number("x-amz-part-number-marker")?.unwrap_or(0);
        Ok(Self {
            marker: to_usize(marker),
            limit,
            count: object.content.part_count(),
        })
    }

    /// The indexes of the page's parts. A part's index is one less than its number.
    fn indexes(&self) -> Range<usize> {
        let end = self.marker.saturating_add(self.limit).min(self.count);
        self.marker.min(end)..end
    }
}

pub async fn get<D: Device>(context: &Context<'_, D>, object: &Object) -> Result<Response> {
    let request = context.request;
    let metadata = Metadata::decode_summary(object.attributes())?;
    if conditions::check_read(request, &conditions::ON_OBJECT, object)? == Freshness::NotModified {
        return Ok(Response::new(StatusCode::NOT_MODIFIED));
    }
    let wanted = WantedAttributes::of(request, object)?;

    let mut document = Xml::new("GetObjectAttributesResponse");
    wanted.write_start(&mut document, &metadata);
    let indexes = wanted.parts.as_ref().map_or(0..0, PartsPage::indexes);
    let checksums: Vec<_> = description::part_checksums(object, &metadata, indexes.start)
        .take(indexes.len())
        .collect();
    let content = object.content.clone();
    let parts = Rows::new(indexes.len(), move |xml, row| {
        let index = indexes.start + row;
        let range = content.part_range(index).expect("the page ends with the last part");
        xml.open("Part")
            .field("PartNumber", index + 1)
            .field("Size", range.end - range.start);
        if let Some(checksum) = checksums.get(row) {
            xml.field(checksum.algorithm.element(), checksum);
        }
        xml.close("Part");
        Ok(())
    });
    let write_end = |xml: &mut Xml| wanted.write_end(xml, object);
    let response = long_xml_response(context.connection, document, parts, write_end).await?;
    Ok(response.with("last-modified", time::http_date(object.modified_ms())))
}
