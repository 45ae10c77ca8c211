//! Having an operation authorised, and calling its handler.

use kantele_runtime::Device;
use kantele_store::{Object, Upload};
use kantele_token::discovery;

use super::access::{Authorised, AuthorisedBucket, authorise};
use super::handlers::list_objects::{self, ObjectListing};
use super::handlers::put::{self, PartUpload};
use super::handlers::{
    absent, acl, attributes, batch, buckets, complete, copy, delete, get, lifecycle, list_buckets, list_uploads,
    multipart, rename, tagging,
};
use super::operation::{ForUser, Needs, OnBucket, OnObject, OnUpload};
use super::rules::uploads;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::Result;
use crate::protocol::request::Request;
use crate::transport::body::RequestBody;
use crate::transport::window::{self, Failure};

pub async fn run<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    needs: Needs<'_>,
) -> Result<Response, Failure> {
    let authorised = match authorise(context, needs) {
        Ok(authorised) => authorised,
        Err(refusal) => {
            check_leading_arguments(context.request, body, needs)?;
            return Err(refusal.into());
        }
    };
    match authorised {
        Authorised::User(handler) => Ok(for_user(context, body, handler).await?),
        Authorised::ExistingBucket => Ok(buckets::create_existing(
            context,
            context.store(),
            body.length != Some(0),
        )?),
        Authorised::Bucket(handler, bucket) => on_bucket(context, body, handler, &bucket).await,
        Authorised::Object(handler, bucket, object) => on_object(context, body, handler, &bucket, object).await,
        Authorised::Upload(handler, bucket, upload) => on_upload(context, body, handler, &bucket, &upload).await,
        Authorised::CopyToObject(bucket, source) => Ok(copy::to_object(context, &bucket, source).await?),
        Authorised::CopyToPart(upload, source) => Ok(copy::to_part(context, &upload, source).await?),
    }
}

/// Checks the arguments whose mistakes a client is told of before it is told of a refusal or of a missing bucket.
///
/// It is called only after such a refusal. A handler that runs reads the same arguments first itself.
pub fn check_leading_arguments(request: &Request, body: &RequestBody<'_>, needs: Needs<'_>) -> Result<()> {
    match needs {
        Needs::Bucket(_, OnBucket::ListObjects) => ObjectListing::of_objects(request).map(drop),
        Needs::Bucket(_, OnBucket::ListVersions) => ObjectListing::of_versions(request).map(drop),
        Needs::Upload(_, OnUpload::PutPart) => PartUpload::of(request, body).map(drop),
        Needs::CopyToPart => uploads::required_part_number(request).map(drop),
        _ => Ok(()),
    }
}

async fn for_user<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    handler: ForUser,
) -> Result<Response> {
    match handler {
        ForUser::ListBuckets => list_buckets::list(context, context.store()).await,
        ForUser::CreateBucket => buckets::create(context, body).await,
        ForUser::DescribeTransports => Ok(window::describe_transports(&context.worker.rdma, discovery::BATCHES)),
    }
}

async fn on_bucket<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    handler: OnBucket<'_>,
    bucket: &AuthorisedBucket,
) -> Result<Response, Failure> {
    let request = context.request;
    let response = match handler {
        OnBucket::Head => buckets::head(context, bucket),
        OnBucket::Delete => buckets::delete(context, bucket).await?,
        OnBucket::GetLocation => buckets::location(context),
        OnBucket::GetTags => tagging::get_for_bucket(context, bucket).await?,
        OnBucket::PutTags => tagging::put_for_bucket(context, body, bucket).await?,
        OnBucket::DeleteTags => tagging::delete_for_bucket(context, bucket).await?,
        OnBucket::GetLifecycle => lifecycle::get(context, bucket).await?,
        OnBucket::PutLifecycle => lifecycle::put(context, body, bucket).await?,
        OnBucket::DeleteLifecycle => lifecycle::delete(context, bucket).await?,
        OnBucket::ListObjects => list_objects::list(context, bucket, ObjectListing::of_objects(request)?).await?,
        OnBucket::ListVersions => list_objects::list(context, bucket, ObjectListing::of_versions(request)?).await?,
        OnBucket::ListUploads => list_uploads::list(context, bucket).await?,
        OnBucket::PutObject => put::object(context, body, bucket).await?,
        OnBucket::RenameObject => rename::object(context, bucket).await?,
        OnBucket::DeleteObject => delete::object(context, bucket).await?,
        OnBucket::DeleteObjects => delete::objects(context, body, bucket).await?,
        OnBucket::Batch(kind) => Box::pin(batch::run(context, body, bucket, kind)).await?,
        OnBucket::PutObjectTags => tagging::put_for_object(context, body, bucket).await?,
        OnBucket::DeleteObjectTags => tagging::delete_for_object(context, bucket).await?,
        OnBucket::CreateUpload => multipart::create(context, bucket).await?,
        OnBucket::CompleteUpload => complete::upload(context, body, bucket).await?,
        OnBucket::GetAcl => acl::get(context, bucket)?,
        OnBucket::PutAcl => acl::put(context, body, bucket).await?,
        OnBucket::AbsentFeature(name) => absent::feature(request, name)?,
    };
    Ok(response)
}

async fn on_object<D: Device>(
    context: &Context<'_, D>,
    body: &RequestBody<'_>,
    handler: OnObject,
    bucket: &AuthorisedBucket,
    object: Object,
) -> Result<Response, Failure> {
    let response = match handler {
        OnObject::Get => get::object(context, body, bucket, object).await?,
        OnObject::Head => get::head(context, bucket, &object)?,
        OnObject::GetAttributes => attributes::get(context, &object).await?,
        OnObject::GetTags => tagging::get_for_object(context, &object).await?,
    };
    Ok(response)
}

async fn on_upload<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    handler: OnUpload,
    bucket: &AuthorisedBucket,
    upload: &Upload,
) -> Result<Response, Failure> {
    let response = match handler {
        OnUpload::PutPart => put::part(context, body, upload).await?,
        OnUpload::ListParts => multipart::list_parts(context, bucket, upload).await?,
        OnUpload::Abort => multipart::abort(context, upload).await?,
    };
    Ok(response)
}
