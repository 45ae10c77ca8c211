//! RenameObject. One record takes the object from one key to the other, so no reader and no crash sees both or neither.

use kantele_runtime::Device;
use kantele_store::{Change, Description, Object};
use twox_hash::XxHash3_128;

use super::redescribe::edited_attributes;
use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::conditions;
use crate::operations::rules::retry::retry;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::metadata::{Metadata, RenameReceipt};
use crate::protocol::request::{self, Request, check_key};

pub const SOURCE: &str = "x-amz-rename-source";
const TOKEN: &str = "x-amz-client-token";

pub async fn object<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    let request = context.request;
    let Some(header) = request.header(SOURCE) else {
        return Code::InvalidArgument.fail(format!("{SOURCE} must name the key to rename"));
    };
    let path = request::decode(header)?;
    let receipt = receipt_for(request, &path);
    retry(async || {
        if !was_done_earlier(context, bucket, receipt)? {
            rename(context, bucket, &find_source(context, bucket, &path, header)?, receipt).await?;
        }
        Ok(Response::ok())
    })
    .await
}

/// The keys that a path may name. Clients write a key alone, or a bucket and a key, with or without a slash in front.
fn readings<'a>(bucket: &AuthorisedBucket, path: &'a str) -> Vec<&'a str> {
    let relative = path.strip_prefix('/').unwrap_or(path);
    let within_bucket = relative
        .strip_prefix(bucket.name())
        .and_then(|rest| rest.strip_prefix('/'));
    vec![within_bucket.unwrap_or(relative), relative, path]
}

/// The one object that the header names, decoded as `path` or as it stands: boto3 leaves the encoding to its user.
fn find_source<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    path: &str,
    header: &str,
) -> Result<Object> {
    let mut keys = [readings(bucket, path), readings(bucket, header)].concat();
    check_key(keys[0])?;
    keys.sort_unstable();
    keys.dedup();

    let is_here = |key: &str| context.visit.is_none_or(|visit| visit.is_home_of(visit.bucket, key));
    let snapshot = context.store().snapshot();
    let keys_here = keys.iter().filter(|key| is_here(key));
    let mut found = keys_here.filter_map(|key| snapshot.object(bucket, key));
    match (found.next(), found.next()) {
        (Some(source), None) => Ok(source),
        (None, _) if !keys.iter().all(|key| is_here(key)) => Code::NotImplemented
            .fail("A rename stays within one shard, and its source is not on its destination's; copy it and delete it"),
        (None, _) => {
            let error = Code::NoSuchKey.because("A rename stays within one bucket, and its source does not exist");
            Err(error.about(bucket.name(), readings(bucket, path)[0]))
        }
        (Some(one), Some(other)) => Code::InvalidArgument.fail(format!(
            "{SOURCE} could mean the key {:?} or the key {:?}; write the one that you mean URL-encoded, as a key alone or as bucket/key",
            one.key(),
            other.key()
        )),
    }
}

async fn rename<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    source: &Object,
    receipt: Option<RenameReceipt>,
) -> Result<()> {
    let request = context.request;
    conditions::require_of_source(request, &conditions::ON_RENAME_SOURCE, source)?;
    let (attributes, _reservation) = edited_attributes(context, source, |metadata| metadata.rename = receipt).await?;
    let description = Description {
        time_ms: source.modified_ms(),
        attributes: &attributes,
    };
    let condition = conditions::for_rename(request);
    let change = Change::rename_object(source, bucket, &request.key, description, condition)?;
    context.store().commit_one(change).await.map_err(|error| match error {
        // To a client, a missing key would be the source.
        kantele_store::Error::ConditionFailed { .. } => S3Error::precondition_failed(),
        error => error.into(),
    })
}

/// What the renamed object keeps of a request that has a token.
fn receipt_for(request: &Request, path: &str) -> Option<RenameReceipt> {
    let mut arguments = vec![path, &request.key];
    for headers in [conditions::ON_OBJECT, conditions::ON_RENAME_SOURCE] {
        arguments.extend(headers.names().map(|name| request.header(name).unwrap_or_default()));
    }
    let digest = |text: &str| XxHash3_128::oneshot(text.as_bytes()).to_le_bytes();
    Some(RenameReceipt {
        token: digest(request.header(TOKEN).filter(|token| !token.is_empty())?),
        arguments: *digest(&arguments.join("\n")).first_chunk()?,
    })
}

/// Whether the request repeats the one that has brought the destination's object there, as a client does that did not
/// see the answer.
fn was_done_earlier<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    receipt: Option<RenameReceipt>,
) -> Result<bool> {
    let (Some(receipt), Ok(destination)) = (receipt, bucket.current_object(context)) else {
        return Ok(false);
    };
    match Metadata::decode_summary(destination.attributes())?.rename {
        Some(earlier) if earlier == receipt => Ok(true),
        Some(earlier) if earlier.token == receipt.token => {
            Code::IdempotencyParameterMismatch.fail(format!("Another rename has had this {TOKEN}"))
        }
        _ => Ok(false),
    }
}
