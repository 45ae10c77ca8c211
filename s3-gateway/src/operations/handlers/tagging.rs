//! Getting, putting and deleting the tags of objects and buckets.

use kantele_runtime::Device;
use kantele_store::Object;
use serde::Deserialize;

use super::redescribe::redescribe;
use crate::context::{Context, Errand};
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::retry::retry;
use crate::operations::rules::tags::{TagSet, Tags};
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::xml::Xml;
use crate::transport::body::{Document, RequestBody, Rows, long_xml_response};

/// The document that gives new tags.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Tagging {
    tag_set: TagSet,
}

pub async fn get_for_object<D: Device>(context: &Context<'_, D>, object: &Object) -> Result<Response> {
    let metadata = Metadata::decode_summary(object.attributes())?;
    answer(context, metadata.tags).await
}

pub async fn put_for_object<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    bucket: &AuthorisedBucket,
) -> Result<Response> {
    let document = Document::receive(context, body).await?;
    let tagging: Tagging = document.parse().await?;
    let tags = tagging.tag_set.for_object()?;
    // The change may wait for a reservation, which a request must not do while it holds one.
    drop(document);
    retry(async || tag_object(context, bucket, &tags).await).await?;
    Ok(Response::ok())
}

pub async fn delete_for_object<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    retry(async || tag_object(context, bucket, &Tags::new()).await).await?;
    Ok(Response::no_content())
}

pub async fn get_for_bucket<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    answer_for_bucket(context, Metadata::decode(bucket.attributes())?.tags).await
}

pub async fn answer_for_bucket(errand: &Errand<'_>, tags: Tags) -> Result<Response> {
    if tags.is_empty() {
        return Code::NoSuchTagSet.fail("The bucket has no tags");
    }
    answer(errand, tags).await
}

/// The tags that a PutBucketTagging gives.
pub async fn read_for_bucket(errand: &Errand<'_>, body: &mut RequestBody<'_>) -> Result<Tags> {
    let document = Document::receive(errand, body).await?;
    let tagging: Tagging = document.parse().await?;
    tagging.tag_set.for_bucket()
}

pub async fn put_for_bucket<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    bucket: &AuthorisedBucket,
) -> Result<Response> {
    let tags = read_for_bucket(context, body).await?;
    retry(async || tag_bucket(context, bucket, &tags).await).await?;
    Ok(Response::no_content())
}

pub async fn delete_for_bucket<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    retry(async || tag_bucket(context, bucket, &Tags::new()).await).await?;
    Ok(Response::no_content())
}

async fn answer(errand: &Errand<'_>, tags: Tags) -> Result<Response> {
    let mut document = Xml::new("Tagging");
    document.open("TagSet");
    let rows = Rows::new(tags.len(), move |xml, index| {
        let (key, value) = &tags[index];
        xml.open("Tag").field("Key", key).field("Value", value).close("Tag");
        Ok(())
    });
    let write_end = |xml: &mut Xml| {
        xml.close("TagSet");
    };
    long_xml_response(errand.connection, document, rows, write_end).await
}

/// Replaces the tags of the object that the request's key has now.
async fn tag_object<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket, tags: &Tags) -> Result<()> {
    let object = bucket.current_object(context)?;
    let set_tags = |metadata: &mut Metadata| metadata.tags.clone_from(tags);
    redescribe(context, &object, object.modified_ms(), set_tags).await
}

async fn tag_bucket<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket, tags: &Tags) -> Result<()> {
    let bucket = bucket.refreshed(context)?;
    let mut metadata = Metadata::decode(bucket.attributes())?;
    metadata.tags.clone_from(tags);
    Ok(context.store().describe_bucket(&bucket, &metadata.encode()).await?)
}
