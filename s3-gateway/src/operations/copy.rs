//! CopyObject and UploadPartCopy.

use std::ops::Range;

use bytes::Bytes;
use kantele_runtime::{Device, yield_now};
use kantele_store::limits::{CHUNK_BYTES, PART_BYTES_MAX};
use kantele_store::{Content, Description, Object};

use super::{absent, conditions, description, put, tagging};
use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::checksum::Checksum;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::metadata::{self, Metadata};
use crate::protocol::request::{self, Request};
use crate::protocol::xml::Xml;
use crate::protocol::{range, time};
use crate::transport::body::{self as payload, Digests, Expected, Stored};

/// The source, and whether it is the request's own key.
fn source<D: Device>(context: &Context<'_, D>) -> Result<(Object, Metadata, bool)> {
    let request = context.request;
    let header = request.header("x-amz-copy-source").unwrap_or_default();
    let (path, version) = header
        .split_once("?versionId=")
        .map_or((header, None), |(path, version)| (path, Some(version)));
    absent::check_version(version)?;
    let path = request::decode(path)?;
    let Some((bucket, key)) = path
        .strip_prefix('/')
        .unwrap_or(&path)
        .split_once('/')
        .filter(|(bucket, key)| !bucket.is_empty() && !key.is_empty())
    else {
        return Code::InvalidArgument.fail("x-amz-copy-source must name a bucket and a key");
    };
    let (object, metadata) = context.source_object(bucket, key)?;
    if !conditions::check_read(request, "x-amz-copy-source-", &object)? {
        return Err(S3Error::precondition_failed());
    }
    Ok((object, metadata, bucket == request.bucket && key == request.key))
}

async fn duplicate<D: Device>(
    context: &Context<'_, D>,
    content: Content,
    range: Range<u64>,
    expected: Expected,
) -> Result<Stored> {
    if range.end - range.start > PART_BYTES_MAX {
        return Code::InvalidRequest.fail(format!(
            "One copy may have {PART_BYTES_MAX} bytes; copy larger objects in parts"
        ));
    }
    let mut writer = context.local.writer(range.end - range.start).await?;
    let mut digests = Digests::new(expected, context.settings.options.etag);
    let (mut reader, mut bytes) = (context.local.reader(content, range), Bytes::new());
    let next = async || {
        yield_now().await;
        if bytes.is_empty() {
            // Through the heap, since a task must not hold one I/O buffer while it waits for another.
            let Some(chunk) = reader.next().await? else {
                return Ok(None);
            };
            bytes = Bytes::copy_from_slice(&chunk);
        }
        Ok(Some(bytes.split_to(bytes.len().min(CHUNK_BYTES))))
    };
    payload::from_stream(&mut writer, context.local.pool(), &mut digests, next).await?;
    Stored::finish(writer, digests, None).await
}

fn replaces(request: &Request, directive: &str) -> Result<bool> {
    match request.header(directive) {
        Some(_) if request.header_is(directive, "REPLACE") => Ok(true),
        Some(_) if !request.header_is(directive, "COPY") => {
            Code::InvalidArgument.fail(format!("{directive} must be COPY or REPLACE"))
        }
        _ => Ok(false),
    }
}

fn result(root: &'static str, etag: Option<metadata::Etag>, checksum: Option<&Checksum>, time_ms: u64) -> Xml {
    let mut document = Xml::new(root);
    document
        .field("LastModified", time::iso_date(time_ms))
        .optional("ETag", etag);
    if let Some(checksum) = checksum {
        document.field(checksum.algorithm.element(), checksum);
    }
    document
}

pub async fn object<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let (request, bucket) = (context.request, context.bucket(Access::Write)?);
    let (object, mut metadata, is_itself) = source(context)?;
    let replaces_headers = replaces(request, "x-amz-metadata-directive")?;
    if replaces_headers {
        metadata.headers = description::headers_to_store(request)?;
    }
    if replaces(request, "x-amz-tagging-directive")? {
        metadata.tags = tagging::from_header(request)?;
    }
    let condition = conditions::for_write(request);
    let own_algorithm = metadata.checksum.as_ref().map(|checksum| checksum.algorithm);
    let expected = Expected {
        algorithm: Expected::of(request)?.algorithm.or(own_algorithm),
        ..Expected::default()
    };
    conditions::check_early(&condition, context.store().snapshot().object(&bucket, &request.key))?;

    let time_ms;
    if is_itself && expected.algorithm == own_algorithm {
        if !replaces_headers && !request.headers.contains_key("x-amz-storage-class") {
            return Code::InvalidRequest.fail("This copy request is illegal because it is trying to copy an object to itself without changing the object's metadata");
        }
        // The condition was checked against what is, or was, current; the commit fails if that is not `object`.
        time_ms = time::now_ms();
        context
            .store()
            .describe_object(
                &object,
                Description {
                    time_ms,
                    attributes: &metadata.encode(),
                },
            )
            .await?;
    } else {
        let size = object.content.bytes();
        let Stored {
            content,
            etag,
            checksum,
        } = duplicate(context, object.content, 0..size, expected).await?;
        (metadata, time_ms) = (
            Metadata {
                etag: Some(etag),
                checksum,
                part_checksums: Default::default(),
                upload_id: None,
                ..metadata
            },
            time::now_ms(),
        );
        let description = Description {
            time_ms,
            attributes: &metadata.encode(),
        };
        context
            .store()
            .put_object(&bucket, &request.key, description, content, condition)
            .await?;
    }
    let mut document = result("CopyObjectResult", metadata.etag, metadata.checksum.as_ref(), time_ms);
    Ok(Response::xml(document.optional(
        "ChecksumType",
        metadata.checksum.as_ref().map(Checksum::kind),
    )))
}

pub async fn part<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let (upload, number, expected) = put::prepare_part(context, Expected::default())?;
    let content = source(context)?.0.content;
    let range = context
        .request
        .header("x-amz-copy-source-range")
        .map_or(Ok(0..content.bytes()), |header| {
            range::for_copy(header, content.bytes())
        })?;
    let stored = duplicate(context, content, range, expected).await?;
    let mut document = result(
        "CopyPartResult",
        Some(stored.etag),
        stored.checksum.as_ref(),
        time::now_ms(),
    );
    put::commit_part(context, &upload, number, stored).await?;
    Ok(Response::xml(&mut document))
}
