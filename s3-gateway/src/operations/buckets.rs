//! Creating, finding, listing and deleting buckets.

use kantele_runtime::{Device, yield_now};
use kantele_store::{Description, Error as StoreError};
use serde::Deserialize;

use super::tagging::TagSet;
use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::is_bucket_name;
use crate::protocol::time;
use crate::protocol::xml::{self, Xml};

const DEFAULT_REGION: &str = "us-east-1";
const BUCKETS_PER_PAGE_MAX: u64 = 10_000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Configuration {
    location_constraint: String,
    tags: TagSet,
}

pub async fn create<D: Device>(context: &mut Context<'_, D>) -> Result<Response> {
    let name = &context.request.bucket;
    if !is_bucket_name(name) {
        return Code::InvalidBucketName
            .fail("A bucket's name has 3 to 63 lower-case letters, digits, dots and hyphens, like a host name");
    }
    let document = context.document().await?;
    let Configuration {
        location_constraint,
        tags,
    } = if document.is_empty() {
        Configuration::default()
    } else {
        xml::parse_body(&document).await?
    };
    let region = &context.settings.options.region;
    if !region.is_empty() && !location_constraint.is_empty() && location_constraint != *region {
        return Code::InvalidLocationConstraint.fail(format!("This target's region is {region}"));
    }
    let metadata = Metadata {
        owner: context.user.name().into(),
        tags: tags.for_bucket()?,
        ..Metadata::default()
    };
    match context
        .store()
        .create_bucket(
            name,
            Description {
                time_ms: time::now_ms(),
                attributes: &metadata.encode(),
            },
        )
        .await
    {
        Ok(_) => {}
        // In its first region, S3 lets an owner create a bucket again, and clients rely on it.
        Err(StoreError::BucketExists) if context.bucket(Access::Own).is_ok() => {
            if !location_constraint.is_empty() || !metadata.tags.is_empty() {
                return Code::BucketAlreadyOwnedByYou.fail("You already own this bucket");
            }
        }
        // Clients that create a bucket before each copy take only this code for harmless.
        Err(StoreError::BucketExists) if context.bucket(Access::Write).is_ok() => {
            return Code::BucketAlreadyOwnedByYou.fail("The bucket exists, and you may write to it");
        }
        Err(error) => return Err(error.into()),
    }
    Ok(Response::ok().with("location", format_args!("/{name}")))
}

fn region<'a, D: Device>(context: &'a Context<'_, D>) -> &'a str {
    Some(context.settings.options.region.as_str())
        .filter(|region| !region.is_empty())
        .unwrap_or(DEFAULT_REGION)
}

pub fn head<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    context.bucket(Access::Read)?;
    Ok(Response::ok().with("x-amz-bucket-region", region(context)))
}

pub fn location<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    context.bucket(Access::Read)?;
    Ok(Response::xml(Xml::new("LocationConstraint").text(
        if region(context) == DEFAULT_REGION {
            ""
        } else {
            region(context)
        },
    )))
}

pub async fn delete<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    context.store().delete_bucket(&context.bucket(Access::Own)?).await?;
    Ok(Response::no_content())
}

/// Those that the user owns or has been granted.
pub async fn list<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let request = context.request;
    let limit = request.number("max-buckets")?.unwrap_or(BUCKETS_PER_PAGE_MAX);
    if !(1..=BUCKETS_PER_PAGE_MAX).contains(&limit) {
        return Code::InvalidArgument.fail(format!("max-buckets must be between 1 and {BUCKETS_PER_PAGE_MAX}"));
    }
    let prefix = request.parameter("prefix").unwrap_or_default();
    let from = request.parameter("continuation-token").unwrap_or_default().max(prefix);
    let (snapshot, mut listed, mut next) = (context.store().snapshot(), Vec::new(), None);
    for (count, bucket) in snapshot
        .buckets(from)
        .take_while(|bucket| bucket.name().starts_with(prefix))
        .enumerate()
    {
        if context.access_to(&bucket)?.0.is_some() {
            if listed.len() as u64 == limit {
                next = Some(bucket);
                break;
            }
            listed.push(bucket);
        }
        if count % 256 == 255 {
            yield_now().await;
        }
    }
    let mut document = Xml::new("ListAllMyBucketsResult");
    document
        .person("Owner", context.user.name())
        .element("Buckets", |list| {
            listed.iter().fold(list, |list, bucket| {
                list.element("Bucket", |entry| {
                    entry
                        .field("Name", bucket.name())
                        .field("CreationDate", time::iso_date(bucket.created_ms()))
                })
            })
        });
    document
        .optional("ContinuationToken", next.as_ref().map(|bucket| bucket.name()))
        .optional("Prefix", request.parameter("prefix"));
    Ok(Response::xml(&mut document))
}
