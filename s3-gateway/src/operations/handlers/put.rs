//! PutObject and UploadPart.
//!
//! Both go in the same steps: negotiate the payload's [`Source`], receive the payload into free space, commit, and
//! answer. Nothing refers to that space before the commit, so a request that fails or is dropped earlier only frees it.

use kantele_runtime::Device;
use kantele_store::{Change, Content, Description, Destination, Error as StoreError, Precondition, Upload};

use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::expiration::with_expiration;
use crate::operations::rules::{conditions, description, formats, uploads};
use crate::protocol::checksum::Checksum;
use crate::protocol::error::Result;
use crate::protocol::lifecycle::Subject;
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
    let destination = Destination::object(bucket, &request.key);
    if !source.is_short(body) {
        context.store().require_index_room(&destination, 0)?;
    }

    let (stored, acknowledgement) = source.receive(context, body, &destination).await?;
    let checksum_type = stored.checksum.as_ref().map(Checksum::kind);
    let response = describe(&stored).with_optional("x-amz-checksum-type", checksum_type);

    metadata.etag = Some(stored.etag);
    metadata.checksum = stored.checksum;
    let new = NewObject {
        bucket,
        metadata: &metadata,
        time_ms: time::now_ms(),
        condition,
    };
    // The object is durable when this returns.
    let response = new.commit_content(context, stored.content, response).await?;
    Ok(acknowledgement.add_to(context, response))
}

/// The object that the request's key is to have, but for its content.
pub struct NewObject<'a> {
    pub bucket: &'a AuthorisedBucket,
    pub metadata: &'a Metadata,
    pub time_ms: u64,
    pub condition: Option<Precondition>,
}

impl NewObject<'_> {
    /// Commits the object with content that has just been written, or for which there was no room.
    pub async fn commit_content<D: Device>(
        &self,
        context: &Context<'_, D>,
        content: Option<Content>,
        response: Response,
    ) -> Result<Response, StoreError> {
        let bytes = content.as_ref().map_or(0, Content::bytes);
        let key = &context.request.key;
        self.commit(context, bytes, response, |description, condition| {
            Change::put_object(
                self.bucket,
                key,
                description,
                content.ok_or(StoreError::Full)?,
                condition,
            )
        })
        .await
    }

    /// Commits the object by a change that gives it content of so many bytes, and completes the response.
    ///
    /// A cache never says that it is full. If it has no room at all, the object counts as stored and evicted at once.
    pub async fn commit<D: Device>(
        &self,
        context: &Context<'_, D>,
        bytes: u64,
        response: Response,
        change: impl FnOnce(Description<'_>, Option<Precondition>) -> Result<Change, StoreError>,
    ) -> Result<Response, StoreError> {
        let store = context.store();
        formats::allow(store, self.metadata).await?;
        let key = &context.request.key;
        let description = Description {
            time_ms: self.time_ms,
            attributes: &self.metadata.encode(),
        };
        let outcome = match change(description, self.condition.clone()) {
            Ok(change) => store.commit_one(change).await,
            Err(error) => Err(error),
        };
        match outcome {
            Ok(()) => {}
            Err(error) if error.is_lack_of_room() && store.is_cached_object(&Destination::object(self.bucket, key)) => {
                store
                    .commit_one(Change::evict_on_arrival(self.bucket, key, self.condition.clone()))
                    .await?;
            }
            Err(error) => return Err(error),
        }
        let tags = &self.metadata.tags;
        Ok(with_expiration(
            response,
            context,
            self.bucket,
            &Subject { key, bytes, tags },
            self.time_ms,
        ))
    }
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
    let destination = Destination::part(upload, number);
    if !source.is_short(body) {
        context.store().require_index_room(&destination, 0)?;
    }
    let (stored, acknowledgement) = source.receive(context, body, &destination).await?;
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
    formats::allow(context.store(), &metadata).await?;
    let description = Description {
        time_ms: time::now_ms(),
        attributes: &metadata.encode(),
    };
    let content = stored.content.ok_or(StoreError::Full)?;
    context.store().put_part(upload, number, description, content).await?;
    Ok(())
}

/// The response to send once the payload has been committed.
fn describe(stored: &Stored) -> Response {
    let response = Response::ok().with("etag", stored.etag);
    description::with_checksum(response, stored.checksum.as_ref())
}
