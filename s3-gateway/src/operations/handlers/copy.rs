//! CopyObject and UploadPartCopy.

use kantele_runtime::Device;
use kantele_store::{Description, Object, Upload};

use super::put;
use super::redescribe::redescribe;
use crate::context::Context;
use crate::http::Response;
use crate::operations::access::{AuthorisedBucket, CopySource};
use crate::operations::rules::conditions::{self, Freshness};
use crate::operations::rules::{description, tags, uploads};
use crate::protocol::checksum::Checksum;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::metadata::{Etag, Metadata};
use crate::protocol::request::Request;
use crate::protocol::xml::Xml;
use crate::protocol::{range, time};
use crate::transport::body::{Expected, duplicate, xml_response};

pub async fn to_object<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    source: CopySource,
) -> Result<Response> {
    let request = context.request;
    let mut metadata = Metadata::decode_summary(source.object.attributes())?;
    check_source_conditions(request, &source.object)?;
    let replaces_headers = replaces(request, "x-amz-metadata-directive")?;
    if replaces_headers {
        metadata.headers = description::headers_to_store(request)?;
    }
    if replaces(request, "x-amz-tagging-directive")? {
        metadata.tags = tags::from_header(request)?;
    }
    let source_algorithm = metadata.checksum.as_ref().map(|checksum| checksum.algorithm);
    let algorithm = Expected::of(request)?.algorithm.or(source_algorithm);
    let condition = put::early_checked_condition(context, bucket)?;

    let keeps_content = source.is_destination && algorithm == source_algorithm;
    if keeps_content {
        if !replaces_headers && !request.headers.contains_key("x-amz-storage-class") {
            return Code::InvalidRequest.fail(
                "This copy request is illegal because it is trying to copy an object to itself without changing the \
                 object's metadata",
            );
        }
        return describe_anew(context, &source.object, &metadata).await;
    }

    put::require_room_for_object(context, bucket)?;
    let content = source.object.content;
    let whole = 0..content.bytes();
    let stored = duplicate(context, content, whole, algorithm).await?;
    let metadata = Metadata {
        etag: Some(stored.etag),
        checksum: stored.checksum,
        headers: metadata.headers,
        tags: metadata.tags,
        ..Metadata::default()
    };
    let description = Description {
        time_ms: time::now_ms(),
        attributes: &metadata.encode(),
    };
    let store = context.store();
    store
        .put_object(bucket, &request.key, description, stored.content, condition)
        .await?;
    Ok(object_answer(&metadata, description.time_ms))
}

/// Gives an object that is copied onto itself the headers and tags of `metadata`. No data moves.
///
/// The request's condition has been checked against what is, or was, current. The commit fails if that is not `object`.
async fn describe_anew<D: Device>(context: &Context<'_, D>, object: &Object, metadata: &Metadata) -> Result<Response> {
    let time_ms = time::now_ms();
    let edit = |stored: &mut Metadata| {
        stored.headers.clone_from(&metadata.headers);
        stored.tags.clone_from(&metadata.tags);
    };
    redescribe(context, object, time_ms, edit).await?;
    Ok(object_answer(metadata, time_ms))
}

pub async fn to_part<D: Device>(context: &Context<'_, D>, upload: &Upload, source: CopySource) -> Result<Response> {
    let request = context.request;
    let number = uploads::required_part_number(request)?;
    let algorithm = uploads::algorithm_of(upload)?;
    check_source_conditions(request, &source.object)?;
    let content = source.object.content;
    let range = match request.header("x-amz-copy-source-range") {
        Some(header) => range::for_copy(header, content.bytes())?,
        None => 0..content.bytes(),
    };

    put::require_room_for_part(context, upload, number)?;
    let stored = duplicate(context, content, range, algorithm).await?;
    let mut document = Xml::new("CopyPartResult");
    write_result(
        &mut document,
        time::now_ms(),
        Some(stored.etag),
        stored.checksum.as_ref(),
    );
    put::commit_part(context, upload, number, stored).await?;
    Ok(xml_response(&mut document))
}

/// A copy has no answer for "not modified", so that too is a failed precondition.
fn check_source_conditions(request: &Request, source: &Object) -> Result<()> {
    match conditions::check_read(request, &conditions::ON_COPY_SOURCE, source)? {
        Freshness::Modified => Ok(()),
        Freshness::NotModified => Err(S3Error::precondition_failed()),
    }
}

/// Whether the header `directive` says to take something from the request, and not from the source.
fn replaces(request: &Request, directive: &str) -> Result<bool> {
    match request.header(directive) {
        None => Ok(false),
        Some(value) if value.eq_ignore_ascii_case("COPY") => Ok(false),
        Some(value) if value.eq_ignore_ascii_case("REPLACE") => Ok(true),
        Some(_) => Code::InvalidArgument.fail(format!("{directive} must be COPY or REPLACE")),
    }
}

fn object_answer(metadata: &Metadata, time_ms: u64) -> Response {
    let checksum = metadata.checksum.as_ref();
    let mut document = Xml::new("CopyObjectResult");
    write_result(&mut document, time_ms, metadata.etag, checksum);
    document.optional("ChecksumType", checksum.map(Checksum::kind));
    xml_response(&mut document)
}

fn write_result(document: &mut Xml, time_ms: u64, etag: Option<Etag>, checksum: Option<&Checksum>) {
    document
        .field("LastModified", time::iso_date(time_ms))
        .optional("ETag", etag);
    if let Some(checksum) = checksum {
        document.field(checksum.algorithm.element(), checksum);
    }
}
