//! CopyObject, which shares its source's extents, and UploadPartCopy, which writes its bytes anew.

use kantele_runtime::Device;
use kantele_store::{Change, Destination, Error as StoreError, Object, Upload};

use super::put::{self, NewObject};
use super::redescribe::redescribe;
use crate::context::Context;
use crate::http::Response;
use crate::operations::access::{AuthorisedBucket, CopySource};
use crate::operations::rules::conditions::{self, ON_COPY_SOURCE};
use crate::operations::rules::expiration::with_expiration;
use crate::operations::rules::{description, tags, uploads};
use crate::protocol::checksum::Checksum;
use crate::protocol::error::{Code, Result};
use crate::protocol::lifecycle::Subject;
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
    conditions::require_of_source(request, &ON_COPY_SOURCE, &source.object)?;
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
        return describe_anew(context, bucket, &source.object, &metadata).await;
    }

    let mut copy = Metadata {
        etag: metadata.etag,
        checksum: metadata.checksum.take(),
        headers: std::mem::take(&mut metadata.headers),
        tags: std::mem::take(&mut metadata.tags),
        ..Metadata::default()
    };
    // As on S3, a copy has no parts, so its ETag and its checksum are of all its bytes.
    if metadata.is_multipart() || algorithm != source_algorithm {
        let whole = 0..source.object.content.bytes();
        context
            .store()
            .require_index_room(&Destination::object(bucket, &request.key), 0)?;
        let digests = duplicate(context, source.object.clone(), whole, None, algorithm).await?;
        copy.etag = Some(digests.etag);
        copy.checksum = digests.checksum;
    }
    let new = NewObject {
        bucket,
        metadata: &copy,
        time_ms: time::now_ms(),
        condition,
    };
    share_or_duplicate(context, &new, source.object).await
}

/// Commits a copy with its source's extents. If the source is gone by then, its bytes are written anew.
async fn share_or_duplicate<D: Device>(
    context: &Context<'_, D>,
    new: &NewObject<'_>,
    source: Object,
) -> Result<Response> {
    let key = &context.request.key;
    let bytes = source.content.bytes();
    let answer = || object_answer(new.metadata, new.time_ms);
    let sharing = new.commit(context, bytes, answer(), |description, condition| {
        Change::copy_object(&source, new.bucket, key, description, condition)
    });
    match sharing.await {
        Err(StoreError::Changed) => {}
        outcome => return Ok(outcome?),
    }
    let destination = Destination::object(new.bucket, key);
    let stored = duplicate(context, source, 0..bytes, Some(&destination), None).await?;
    Ok(new.commit_content(context, stored.content, answer()).await?)
}

/// Gives an object that is copied onto itself the headers and tags of `metadata`. No data moves.
///
/// The request's condition has been checked against what is, or was, current. The commit fails if that is not `object`.
async fn describe_anew<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    object: &Object,
    metadata: &Metadata,
) -> Result<Response> {
    let time_ms = time::now_ms();
    let edit = |stored: &mut Metadata| {
        stored.headers.clone_from(&metadata.headers);
        stored.tags.clone_from(&metadata.tags);
    };
    redescribe(context, object, time_ms, edit).await?;
    let subject = Subject::of(object, &metadata.tags);
    Ok(with_expiration(
        object_answer(metadata, time_ms),
        context,
        bucket,
        &subject,
        time_ms,
    ))
}

pub async fn to_part<D: Device>(context: &Context<'_, D>, upload: &Upload, source: CopySource) -> Result<Response> {
    let request = context.request;
    let number = uploads::required_part_number(request)?;
    let algorithm = uploads::algorithm_of(upload)?;
    conditions::require_of_source(request, &ON_COPY_SOURCE, &source.object)?;
    let bytes = source.object.content.bytes();
    let range = match request.header("x-amz-copy-source-range") {
        Some(header) => range::for_copy(header, bytes)?,
        None => 0..bytes,
    };

    let destination = Destination::part(upload, number);
    context.store().require_index_room(&destination, 0)?;
    let stored = duplicate(context, source.object, range, Some(&destination), algorithm).await?;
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
