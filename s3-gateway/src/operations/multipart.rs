//! Creating, finding and aborting multipart uploads, and listing their parts.

use std::fmt;

use kantele_runtime::{Device, to_usize};
use kantele_store::limits::PARTS_MAX;
use kantele_store::{Description, Error as StoreError, Upload};

use super::description;
use super::listing::PAGE_MAX;
use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::checksum::{Algorithm, kind_name};
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;
use crate::protocol::time;
use crate::protocol::xml::Xml;

#[derive(Clone, Copy)]
pub struct UploadId(pub u64);

impl UploadId {
    pub fn parse(text: &str) -> Option<Self> {
        kantele_rdma::token::hex_field(text, 16).ok().map(Self)
    }

    pub fn of(request: &Request) -> Option<Self> {
        Self::parse(request.parameter("uploadId")?)
    }
}

impl fmt::Display for UploadId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

pub fn part_number(request: &Request) -> Result<Option<u16>> {
    let valid = |number: u64| {
        u16::try_from(number)
            .ok()
            .filter(|number| (1..=PARTS_MAX).contains(number))
    };
    let invalid = || {
        Code::InvalidArgument.because(format!(
            "Part number must be an integer between 1 and {PARTS_MAX}, inclusive"
        ))
    };
    request
        .number("partNumber")?
        .map(|number| valid(number).ok_or_else(invalid))
        .transpose()
}

pub fn find<D: Device>(context: &Context<'_, D>, needed: Access) -> Result<(Upload, Metadata)> {
    let (request, snapshot) = (context.request, context.store().snapshot());
    let bucket = context.bucket_in(&snapshot, needed)?;
    let upload = UploadId::of(request)
        .and_then(|id| snapshot.upload(&bucket, &request.key, id.0))
        .ok_or(StoreError::NoSuchUpload)?;
    Metadata::decode(upload.attributes()).map(|metadata| (upload, metadata))
}

/// Whether `x-amz-checksum-type` asks for a composite checksum.
pub fn wants_composite(request: &Request) -> Result<Option<bool>> {
    let named = |_| {
        [true, false]
            .into_iter()
            .find(|&composite| request.header_is("x-amz-checksum-type", kind_name(composite)))
    };
    let invalid = || Code::InvalidRequest.because("x-amz-checksum-type must be COMPOSITE or FULL_OBJECT");
    request
        .header("x-amz-checksum-type")
        .map(|value| named(value).ok_or_else(invalid))
        .transpose()
}

fn checksum_plan(request: &Request) -> Result<Option<(Algorithm, bool)>> {
    let algorithm = request
        .header("x-amz-checksum-algorithm")
        .map(Algorithm::named)
        .transpose()?;
    match (algorithm, wants_composite(request)?) {
        (None, None) => Ok(None),
        (None, Some(_)) => Code::InvalidRequest.fail("x-amz-checksum-type needs x-amz-checksum-algorithm"),
        (Some(algorithm), composite) => {
            let composite = composite.unwrap_or(algorithm != Algorithm::Crc64Nvme);
            if (composite && algorithm == Algorithm::Crc64Nvme) || (!composite && !algorithm.combines()) {
                return Code::InvalidRequest.fail(format!(
                    "The {} checksum type cannot be used with {}",
                    kind_name(composite),
                    algorithm.name()
                ));
            }
            Ok(Some((algorithm, composite)))
        }
    }
}

pub async fn create<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let (request, bucket) = (context.request, context.bucket(Access::Write)?);
    let checksum_plan = checksum_plan(request)?;
    let attributes = &Metadata {
        checksum_plan,
        owner: context.user.name().into(),
        ..description::from_request(request)?
    }
    .encode();
    let upload = context
        .store()
        .create_upload(
            &bucket,
            &request.key,
            Description {
                time_ms: time::now_ms(),
                attributes,
            },
        )
        .await?;
    let mut document = Xml::new("InitiateMultipartUploadResult");
    document
        .field("Bucket", bucket.name())
        .key(&request.key)
        .field("UploadId", UploadId(upload.id()));
    let response = Response::xml(&mut document).with_optional(
        "x-amz-checksum-algorithm",
        checksum_plan.map(|(algorithm, _)| algorithm.name()),
    );
    Ok(response.with_optional(
        "x-amz-checksum-type",
        checksum_plan.map(|(_, composite)| kind_name(composite)),
    ))
}

pub async fn abort<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    context.store().abort_upload(&find(context, Access::Write)?.0).await?;
    Ok(Response::no_content())
}

/// What both listings say about an upload.
pub fn describe<'a>(xml: &'a mut Xml, upload: &Upload, metadata: &Metadata, owner: &str) -> &'a mut Xml {
    xml.field("UploadId", UploadId(upload.id()))
        .person("Initiator", &metadata.owner)
        .person("Owner", owner)
        .field("StorageClass", "STANDARD");
    let plan = metadata.checksum_plan.iter();
    plan.fold(xml, |xml, &(algorithm, composite)| {
        xml.field("ChecksumAlgorithm", algorithm.name())
            .field("ChecksumType", kind_name(composite))
    })
}

pub fn list_parts<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let (request, (upload, metadata)) = (context.request, find(context, Access::Read)?);
    let limit = request.number("max-parts")?.map_or(PAGE_MAX, to_usize).min(PAGE_MAX);
    let marker = request.number("part-number-marker")?.unwrap_or(0);
    let from = u16::try_from(marker.saturating_add(1)).unwrap_or(u16::MAX);
    let mut parts: Vec<_> = context
        .store()
        .snapshot()
        .parts(&upload, from)
        .take(limit + 1)
        .collect();
    let is_truncated = parts.len() > limit;
    parts.truncate(limit);

    let (mut document, owner) = (
        Xml::new("ListPartsResult"),
        context.access_to(&context.bucket(Access::Read)?)?.1,
    );
    describe(
        document.field("Bucket", &request.bucket).key(&request.key),
        &upload,
        &metadata,
        &owner,
    );
    document.field("PartNumberMarker", marker).field(
        "NextPartNumberMarker",
        parts.last().map_or(marker, |part| part.number().into()),
    );
    document.field("MaxParts", limit).field("IsTruncated", is_truncated);
    for part in parts {
        let Metadata { etag, checksum, .. } = Metadata::decode(part.attributes())?;
        document.element("Part", |xml| {
            xml.field("PartNumber", part.number())
                .field("LastModified", time::iso_date(part.modified_ms()));
            xml.optional("ETag", etag).field("Size", part.content.bytes());
            checksum
                .iter()
                .fold(xml, |xml, checksum| xml.field(checksum.algorithm.element(), checksum))
        });
    }
    Ok(Response::xml(&mut document))
}
