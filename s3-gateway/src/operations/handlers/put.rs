//! PutObject and UploadPart.
//!
//! Both go in the same steps: negotiate the payload's [`Source`], receive the payload into free space, commit, and
//! answer. Nothing refers to that space before the commit, so a request that fails or is dropped earlier only frees it.

use kantele_runtime::Device;
use kantele_store::{Description, Precondition, Upload};

use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::{conditions, description, uploads};
use crate::protocol::checksum::Checksum;
use crate::protocol::error::Result;
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;
use crate::protocol::time;
use crate::transport::Source;
use crate::transport::body::{RequestBody, Stored};
use crate::transport::window::Failure;

pub async fn object<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    bucket: &AuthorisedBucket,
) -> Result<Response, Failure> {
    let request = context.request;
    let mut metadata = description::from_request(request)?;
    let source = Source::negotiate(request, body.length)?;
    let condition = early_checked_condition(context, bucket)?;
    if !source.is_short(body) {
        require_room_for_object(context, bucket)?;
    }

    let (stored, acknowledgement) = source.receive(context, body).await?;
    let checksum_type = stored.checksum.as_ref().map(Checksum::kind);
    let response = describe(&stored).with_optional("x-amz-checksum-type", checksum_type);

    metadata.etag = Some(stored.etag);
    metadata.checksum = stored.checksum;
    let description = Description {
        time_ms: time::now_ms(),
        attributes: &metadata.encode(),
    };
    let store = context.store();
    // The object is durable when this returns.
    store
        .put_object(bucket, &request.key, description, stored.content, condition)
        .await?;
    Ok(acknowledgement.add_to(context, response))
}

/// The arguments of an UploadPart.
pub struct PartUpload {
    source: Source,
    number: u16,
}

impl PartUpload {
    pub fn of(request: &Request, body: &RequestBody<'_>) -> Result<Self> {
        Ok(Self {
            source: Source::negotiate(request, body.length)?,
            number: uploads::required_part_number(request)?,
        })
    }
}

pub async fn part<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    upload: &Upload,
) -> Result<Response, Failure> {
    let PartUpload { mut source, number } = PartUpload::of(context.request, body)?;
    if let Some(algorithm) = uploads::algorithm_of(upload)? {
        source.require_checksum(algorithm)?;
    }
    if !source.is_short(body) {
        require_room_for_part(context, upload, number)?;
    }
    let (stored, acknowledgement) = source.receive(context, body).await?;
    let response = describe(&stored);
    commit_part(context, upload, number, stored).await?;
    Ok(acknowledgement.add_to(context, response))
}

/// The condition for writing to the request's key, if it has one. Fails if the condition does not hold even now.
///
/// That spares a client the upload of a body that would be refused. The commit decides again.
pub fn early_checked_condition<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
) -> Result<Option<Precondition>> {
    let Some(condition) = conditions::for_write(context.request) else {
        return Ok(None);
    };
    let current = context.store().snapshot().object(bucket, &context.request.key);
    condition.require(current.as_ref())?;
    Ok(Some(condition))
}

/// Fails if the index has no room for the request's key, even without attributes. The commit decides again.
pub fn require_room_for_object<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<()> {
    let key = &context.request.key;
    Ok(context.store().require_index_room_for_object(bucket, key, 0)?)
}

/// Fails if the index has no room for the part, even without attributes. The commit decides again.
pub fn require_room_for_part<D: Device>(context: &Context<'_, D>, upload: &Upload, number: u16) -> Result<()> {
    Ok(context.store().require_index_room_for_part(upload, number, 0)?)
}

pub async fn commit_part<D: Device>(
    context: &Context<'_, D>,
    upload: &Upload,
    number: u16,
    stored: Stored,
) -> Result<()> {
    let metadata = Metadata {
        etag: Some(stored.etag),
        checksum: stored.checksum,
        ..Metadata::default()
    };
    let description = Description {
        time_ms: time::now_ms(),
        attributes: &metadata.encode(),
    };
    let store = context.store();
    store.put_part(upload, number, description, stored.content).await?;
    Ok(())
}

/// The response to send once the payload has been committed.
fn describe(stored: &Stored) -> Response {
    let response = Response::ok().with("etag", stored.etag);
    description::with_checksum(response, stored.checksum.as_ref())
}
