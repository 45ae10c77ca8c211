//! CreateBucket, HeadBucket, GetBucketLocation and DeleteBucket.

use kantele_runtime::Device;
use kantele_store::{Description, Error as StoreError};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::config::DEFAULT_REGION;
use crate::context::{Context, Errand};
use crate::http::Response;
use crate::operations::access::{self, AuthorisedBucket};
use crate::operations::directory::Directory;
use crate::operations::rules::tags::{TagSet, Tags};
use crate::operations::rules::unsupported;
use crate::protocol::auth::Access;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::is_bucket_name;
use crate::protocol::time;
use crate::protocol::xml::Xml;
use crate::transport::body::{Document, RequestBody, xml_response};

/// The document that a CreateBucket may have.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Configuration {
    location_constraint: String,
    tags: TagSet,
    /// Only a directory bucket has this and `bucket`.
    location: Option<IgnoredAny>,
    bucket: Option<IgnoredAny>,
}

/// What a CreateBucket asks for.
pub struct Creation {
    pub tags: Tags,
    /// Whether it asks for more than a plain bucket.
    pub is_configured: bool,
}

pub async fn read_creation(errand: &Errand<'_>, body: &mut RequestBody<'_>) -> Result<Creation> {
    let name = &errand.request.bucket;
    if !is_bucket_name(name) {
        return Code::InvalidBucketName
            .fail("A bucket's name has 3 to 63 lower-case letters, digits, dots and hyphens, like a host name");
    }
    let document = Document::receive(errand, body).await?;
    let mut configuration = Configuration::default();
    if !document.is_empty() {
        configuration = document.parse().await?;
    }
    if configuration.location.is_some() || configuration.bucket.is_some() {
        return unsupported::feature("A directory bucket");
    }
    let location = configuration.location_constraint;
    let region = &errand.settings.options.region;
    if !region.is_empty() && !location.is_empty() && location != *region {
        return Code::InvalidLocationConstraint.fail(format!("This target's region is {region}"));
    }
    let tags = configuration.tags.for_bucket()?;
    Ok(Creation {
        is_configured: !location.is_empty() || !tags.is_empty(),
        tags,
    })
}

pub async fn create<D: Device>(context: &Context<'_, D>, body: &mut RequestBody<'_>) -> Result<Response> {
    let name = &context.request.bucket;
    let Creation { tags, is_configured } = read_creation(context, body).await?;
    let metadata = Metadata {
        owner: context.user.name().into(),
        tags,
        ..Metadata::default()
    };
    let description = Description {
        time_ms: time::now_ms(),
        attributes: &metadata.encode(),
    };
    match context.store().create_bucket(name, description).await {
        Ok(_) => Ok(created(name)),
        Err(StoreError::BucketExists) => create_existing(context, context.store(), is_configured),
        Err(error) => Err(error.into()),
    }
}

/// Answers a CreateBucket of a bucket that exists. `is_configured` says whether it asks for more than a plain bucket.
pub fn create_existing(errand: &Errand<'_>, buckets: &impl Directory, is_configured: bool) -> Result<Response> {
    if access::user_may(errand, buckets, Access::Own) {
        if is_configured {
            return Code::BucketAlreadyOwnedByYou.fail("You already own this bucket");
        }
        // In its first region, S3 lets an owner create a bucket again, and clients rely on it.
        return Ok(created(&errand.request.bucket));
    }
    // Clients that create a bucket before each copy take only this code for harmless.
    if access::user_may(errand, buckets, Access::Write) {
        return Code::BucketAlreadyOwnedByYou.fail("The bucket exists, and you may write to it");
    }
    Err(StoreError::BucketExists.into())
}

pub fn created(name: &str) -> Response {
    Response::ok().with("location", format_args!("/{name}"))
}

pub fn head<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Response {
    describe(context, context.store().snapshot().settings(bucket).fields().is_cache)
}

/// The answer to HeadBucket.
pub fn describe(errand: &Errand<'_>, is_cache: bool) -> Response {
    Response::ok()
        .with("x-amz-bucket-region", errand.settings.options.region_of_buckets())
        .with(kantele_token::discovery::CACHE, is_cache)
}

pub fn location(errand: &Errand<'_>) -> Response {
    let mut document = Xml::new("LocationConstraint");
    let region = errand.settings.options.region_of_buckets();
    // S3 writes its first region as no constraint.
    if region != DEFAULT_REGION {
        document.text(region);
    }
    xml_response(&mut document)
}

pub async fn delete<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    context.store().delete_bucket(bucket).await?;
    Ok(Response::no_content())
}
