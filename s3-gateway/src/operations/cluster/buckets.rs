//! The requests that make or change a bucket's record. Each is answered once all targets have followed.

use kantele_store::Error as StoreError;

use crate::cluster::records::{BucketRecord, Key};
use crate::cluster::{Plan, View};
use crate::context::Errand;
use crate::http::Response;
use crate::operations::access;
use crate::operations::handlers::buckets::{Creation, create_existing, created, read_creation};
use crate::operations::rules::tags::Tags;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::time;
use crate::transport::body::RequestBody;

pub async fn create(errand: &Errand<'_>, view: &View, body: &mut RequestBody<'_>) -> Result<Response> {
    if !access::may_create(errand, &*view.catalog)? {
        return create_existing(errand, &*view.catalog, body.length != Some(0));
    }
    let Creation { tags, is_configured } = read_creation(errand, body).await?;
    let name = &errand.request.bucket;
    let wanted = BucketRecord {
        name: name.clone(),
        created_ms: time::now_ms(),
        owner: errand.user.name().into(),
        tags,
        ..BucketRecord::default()
    };
    // Clients create their bucket before they use it, and a cache goes on without etcd.
    if view.catalog.buckets.get(name).is_some_and(|bucket| bucket.is_cache) {
        return create_existing(errand, &*view.catalog, is_configured);
    }

    let cluster = &view.cluster;
    let creating = cluster.change(|catalog| match catalog.buckets.get(name) {
        Some(_) if catalog.deletions.contains_key(name) => Code::OperationAborted.fail("The bucket is being deleted"),
        Some(_) => Ok(Plan::default()),
        None => Ok(cluster.put(Key::Bucket(name), &catalog.place(&wanted)?, None).into()),
    });
    creating.await?;
    let catalog = cluster.catalog();
    match catalog.buckets.get(name) {
        Some(bucket) if bucket.created_ms != wanted.created_ms || bucket.owner != wanted.owner => {
            create_existing(errand, &*catalog, is_configured)
        }
        _ => Ok(created(name)),
    }
}

pub async fn set_tags(view: &View, bucket: &BucketRecord, tags: Tags) -> Result<Response> {
    edit(view, bucket, |record| record.tags.clone_from(&tags)).await?;
    Ok(Response::no_content())
}

pub async fn set_rules(view: &View, bucket: &BucketRecord, rules: &[u8]) -> Result<()> {
    edit(view, bucket, |record| record.rules = rules.into()).await
}

/// Changes the latest record of the bucket that has been authorised, and of no later one with its name.
async fn edit(view: &View, bucket: &BucketRecord, edit: impl Fn(&mut BucketRecord)) -> Result<()> {
    let cluster = &view.cluster;
    let editing = cluster.change(|catalog| {
        let mut record = catalog.latest(bucket).ok_or(StoreError::NoSuchBucket)?.clone();
        edit(&mut record);
        Ok::<_, S3Error>(cluster.put(Key::Bucket(&bucket.name), &record, None).into())
    });
    editing.await
}
