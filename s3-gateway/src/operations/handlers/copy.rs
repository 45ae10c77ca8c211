//! CopyObject, which shares its source's extents, and UploadPartCopy, which writes its bytes anew. From another shard,
//! both move the bytes.

use kantele_runtime::Device;
use kantele_store::{Change, Destination, Error as StoreError, Object, Upload};

use super::put::{self, NewObject};
use super::redescribe::redescribe;
use crate::cluster::ReplyBody;
use crate::cluster::calls::{Action, Call, RemoteObject};
use crate::cluster::records::BucketRecord;
use crate::context::Context;
use crate::http::Response;
use crate::operations::access::{AuthorisedBucket, CopySource};
use crate::operations::rules::conditions::{self, ON_COPY_SOURCE};
use crate::operations::rules::expiration::with_expiration;
use crate::operations::rules::{description, tags, uploads};
use crate::protocol::checksum::{Algorithm, Checksum};
use crate::protocol::error::{Code, Result};
use crate::protocol::lifecycle::Subject;
use crate::protocol::metadata::{Etag, Metadata};
use crate::protocol::request::Request;
use crate::protocol::store_terms::ObjectFacts;
use crate::protocol::xml::Xml;
use crate::protocol::{range, time};
use crate::transport::body::{Expected, duplicate, duplicate_remote, xml_response};

const SOURCE_RANGE: &str = "x-amz-copy-source-range";

/// What a CopyObject is to store beside its bytes.
struct Terms {
    /// With the source's ETag and checksum.
    metadata: Metadata,
    replaces_headers: bool,
    algorithm: Option<Algorithm>,
    /// Whether the copy's checksum is to be by the source's algorithm.
    keeps_algorithm: bool,
    /// Whether the source's ETag and checksum are the copy's too. As on S3, a copy has no parts, so its ETag and its
    /// checksum are of all its bytes.
    keeps_digests: bool,
}

impl Terms {
    fn of(request: &Request, source: &impl ObjectFacts) -> Result<Self> {
        let original = Metadata::decode_summary(source.attributes())?;
        conditions::require_of_source(request, &ON_COPY_SOURCE, source)?;
        let has_parts = original.is_multipart();
        let mut metadata = Metadata {
            etag: original.etag,
            checksum: original.checksum,
            headers: original.headers,
            tags: original.tags,
            ..Metadata::default()
        };
        let replaces_headers = replaces(request, "x-amz-metadata-directive")?;
        if replaces_headers {
            metadata.headers = description::headers_to_store(request)?;
        }
        if replaces(request, "x-amz-tagging-directive")? {
            metadata.tags = tags::from_header(request)?;
        }
        let source_algorithm = metadata.checksum.as_ref().map(|checksum| checksum.algorithm);
        let algorithm = Expected::of(request)?.algorithm.or(source_algorithm);
        let keeps_algorithm = algorithm == source_algorithm;
        Ok(Self {
            metadata,
            replaces_headers,
            algorithm,
            keeps_algorithm,
            keeps_digests: keeps_algorithm && !has_parts,
        })
    }
}

pub async fn to_object<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    source: CopySource,
) -> Result<Response> {
    match source {
        CopySource::Here { object, is_destination } => within_store(context, bucket, object, is_destination).await,
        CopySource::Elsewhere { bucket: from, key } => Box::pin(between_shards(context, bucket, &from, &key)).await,
    }
}

async fn within_store<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    source: Object,
    is_destination: bool,
) -> Result<Response> {
    let request = context.request;
    let mut terms = Terms::of(request, &source)?;
    let condition = put::early_checked_condition(context, bucket)?;

    if is_destination && terms.keeps_algorithm {
        if !terms.replaces_headers && !request.headers.contains_key("x-amz-storage-class") {
            return Code::InvalidRequest.fail(
                "This copy request is illegal because it is trying to copy an object to itself without changing the \
                 object's metadata",
            );
        }
        return describe_anew(context, bucket, &source, &terms.metadata).await;
    }

    if !terms.keeps_digests {
        let whole = 0..source.content.bytes();
        context
            .store()
            .require_index_room(&Destination::object(bucket, &request.key), 0)?;
        let digests = duplicate(context, source.clone(), whole, None, terms.algorithm).await?;
        terms.metadata.etag = Some(digests.etag);
        terms.metadata.checksum = digests.checksum;
    }
    let new = NewObject {
        bucket,
        metadata: &terms.metadata,
        time_ms: time::now_ms(),
        condition,
    };
    context.make_room(source.content.bytes()).await?;
    share_or_duplicate(context, &new, source).await
}

async fn between_shards<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    source_bucket: &BucketRecord,
    source_key: &str,
) -> Result<Response> {
    let (original, bytes) = read_remote(context, source_bucket, source_key, None).await?;
    let mut terms = Terms::of(context.request, &original)?;
    let condition = put::early_checked_condition(context, bucket)?;
    let destination = Destination::object(bucket, &context.request.key);
    context.store().require_index_room(&destination, 0)?;

    let kept_checksum = terms.metadata.checksum.as_ref().filter(|_| terms.keeps_digests);
    let expected = Expected {
        algorithm: terms.algorithm,
        value: kept_checksum.map(Checksum::to_string),
        ..Expected::default()
    };
    let stored = duplicate_remote(context, bytes, &destination, expected).await?;
    if !terms.keeps_digests {
        terms.metadata.etag = Some(stored.etag);
        terms.metadata.checksum = stored.checksum;
    }
    let new = NewObject {
        bucket,
        metadata: &terms.metadata,
        time_ms: time::now_ms(),
        condition,
    };
    let answer = object_answer(new.metadata, new.time_ms);
    Ok(new.commit_content(context, stored.content, answer).await?)
}

/// Has the shard of a key send one version of its object.
async fn read_remote<D: Device>(
    context: &Context<'_, D>,
    bucket: &BucketRecord,
    key: &str,
    range: Option<&str>,
) -> Result<(RemoteObject, ReplyBody)> {
    let neighbours = context.visit.expect("only a shard has other shards").neighbours;
    let action = Action::Read {
        key: key.into(),
        range: range.map(str::to_owned),
    };
    let shard = neighbours.view.home(bucket, key)?;
    let read = neighbours.call(shard, &Call::on(bucket, action)).await;
    read.map_err(|error| error.about(&bucket.name, key))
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
    let destination = Destination::part(upload, number);
    let wanted = request.header(SOURCE_RANGE);
    let stored = match source {
        CopySource::Here { object, .. } => {
            conditions::require_of_source(request, &ON_COPY_SOURCE, &object)?;
            let range = range::for_copy_or_all(wanted, object.content.bytes())?;
            context.store().require_index_room(&destination, 0)?;
            duplicate(context, object, range, Some(&destination), algorithm).await?
        }
        CopySource::Elsewhere { bucket, key } => {
            let (original, bytes) = Box::pin(read_remote(context, &bucket, &key, wanted)).await?;
            conditions::require_of_source(request, &ON_COPY_SOURCE, &original)?;
            context.store().require_index_room(&destination, 0)?;
            let expected = Expected {
                algorithm,
                ..Expected::default()
            };
            Box::pin(duplicate_remote(context, bytes, &destination, expected)).await?
        }
    };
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
