//! CreateMultipartUpload, AbortMultipartUpload and ListParts.

use kantele_runtime::Device;
use kantele_store::{Description, Part, Upload};

use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::expiration::with_abort_date;
use crate::operations::rules::pacing::pace;
use crate::operations::rules::uploads::{self, UploadId};
use crate::operations::rules::{conditions, description, formats, listing};
use crate::protocol::checksum::{Algorithm, kind_name};
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;
use crate::protocol::time;
use crate::protocol::xml::Xml;
use crate::transport::body::{Rows, long_xml_response, xml_response};

pub async fn create<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    let request = context.request;
    let checksum_plan = checksum_plan(request)?;
    let metadata = Metadata {
        checksum_plan,
        owner: context.user.name().into(),
        ..description::from_request(request)?
    };
    formats::allow(context.store(), &metadata).await?;
    let description = Description {
        time_ms: time::now_ms(),
        attributes: &metadata.encode(),
    };
    let upload = context.store().create_upload(bucket, &request.key, description).await?;

    let mut document = Xml::new("InitiateMultipartUploadResult");
    document
        .field("Bucket", bucket.name())
        .key(&request.key)
        .field("UploadId", UploadId(upload.id()));
    let mut response = xml_response(&mut document);
    if let Some((algorithm, is_composite)) = checksum_plan {
        response = response
            .with("x-amz-checksum-algorithm", algorithm.name())
            .with("x-amz-checksum-type", kind_name(is_composite));
    }
    Ok(with_abort_date(response, context, bucket, &upload))
}

/// The checksum algorithm that a new upload is to have, and whether its object's checksum is to be composite.
fn checksum_plan(request: &Request) -> Result<Option<(Algorithm, bool)>> {
    let Some(name) = request.header("x-amz-checksum-algorithm") else {
        return match uploads::wants_composite(request)? {
            Some(_) => Code::InvalidRequest.fail("x-amz-checksum-type needs x-amz-checksum-algorithm"),
            None => Ok(None),
        };
    };
    let algorithm = Algorithm::named(name)?;
    let can_be_composite = algorithm != Algorithm::Crc64Nvme;
    let is_composite = uploads::wants_composite(request)?.unwrap_or(can_be_composite);
    let is_possible = if is_composite {
        can_be_composite
    } else {
        algorithm.combines()
    };
    if !is_possible {
        return Code::InvalidRequest.fail(format!(
            "The {} checksum type cannot be used with {}",
            kind_name(is_composite),
            algorithm.name()
        ));
    }
    Ok(Some((algorithm, is_composite)))
}

pub async fn abort<D: Device>(context: &Context<'_, D>, upload: &Upload) -> Result<Response> {
    conditions::require_of_abort(context.request, upload)?;
    context.store().abort_upload(upload).await?;
    Ok(Response::no_content())
}

pub async fn list_parts<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    upload: &Upload,
) -> Result<Response> {
    let request = context.request;
    let limit = listing::page_size(request.number("max-parts")?);
    let marker = request.number("part-number-marker")?.unwrap_or(0);
    // One part more than the page holds shows that the page is truncated.
    let mut parts = parts_behind(context, upload, marker, limit + 1).await;
    let is_truncated = parts.len() > limit;
    parts.truncate(limit);
    let next_marker = parts.last().map_or(marker, |part| part.number().into());

    let mut document = Xml::new("ListPartsResult");
    document.field("Bucket", &request.bucket).key(&request.key);
    uploads::describe(&mut document, upload, bucket.owner())?;
    document
        .field("PartNumberMarker", marker)
        .field("NextPartNumberMarker", next_marker)
        .field("MaxParts", limit)
        .field("IsTruncated", is_truncated);
    let rows = Rows::new(parts.len(), move |xml, index| write_part(xml, &parts[index]));
    let response = long_xml_response(context.connection, document, rows, |_| {}).await?;
    Ok(with_abort_date(response, context, bucket, upload))
}

/// Up to `count` of an upload's parts whose numbers are above `marker`.
async fn parts_behind<D: Device>(context: &Context<'_, D>, upload: &Upload, marker: u64, count: usize) -> Vec<Part> {
    let first_number = u16::try_from(marker.saturating_add(1)).unwrap_or(u16::MAX);
    let snapshot = context.store().snapshot();
    let mut parts = Vec::new();
    for (index, part) in snapshot.parts(upload, first_number).take(count).enumerate() {
        parts.push(part);
        pace(index).await;
    }
    parts
}

fn write_part(xml: &mut Xml, part: &Part) -> Result<()> {
    let metadata = Metadata::decode(part.attributes())?;
    xml.open("Part")
        .field("PartNumber", part.number())
        .field("LastModified", time::iso_date(part.modified_ms()))
        .optional("ETag", metadata.etag)
        .field("Size", part.content.bytes());
    if let Some(checksum) = &metadata.checksum {
        xml.field(checksum.algorithm.element(), checksum);
    }
    xml.close("Part");
    Ok(())
}
