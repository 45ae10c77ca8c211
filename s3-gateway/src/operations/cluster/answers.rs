//! A shard's answers to the calls of other targets, which have authorised their clients themselves.

use std::rc::Rc;
use std::time::Duration;

use bytes::Buf;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Incoming};
use kantele_runtime::{Device, Remote, timeout, to_usize};
use kantele_store::{Bucket, Error as StoreError, Object, Snapshot, Upload, Use};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::cluster::calls::{self, Action, Call, Listing, Refusal, RemoteObject, RemoteUpload};
use crate::cluster::quota::Holding;
use crate::cluster::{BucketUsage, Unavailable, View, home_among};
use crate::http::{BodyPiece, Connection, Response, ResponseBody};
use crate::operations::handlers::delete;
use crate::operations::rules::listing::Query;
use crate::operations::rules::pacing::pace;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::metadata::{Metadata, listed_attributes};
use crate::protocol::range;
use crate::protocol::request::Request;
use crate::state::ServedShard;
use crate::transport::body::BodyDownload;

pub fn is_call(request: &Request) -> bool {
    request.method == http::Method::POST && request.bucket.starts_with('.') && request.path == calls::PATH
}

/// Answers a call whose stamp has been checked.
pub async fn answer_call<D: Device>(
    served: &ServedShard<D>,
    view: &View,
    connection: &Rc<Connection>,
    request: &Request,
    body: &mut Incoming,
    idle_timeout: Duration,
) -> Result<Response> {
    let _charge = connection
        .budget()
        .charge_backlog(2 * to_usize(body.size_hint().lower()))?;
    let call = receive(request, body, idle_timeout).await?;
    let store = served.local.store();
    let Call::OnBucket {
        name,
        created_ms,
        action,
    } = call
    else {
        return Ok(with_value(&BucketUsage::of_all(store).await));
    };

    store.lease().confirm().await?;
    let catalog = view.cluster.catalog();
    let is_cache = catalog.buckets.get(&name).is_some_and(|record| record.is_cache);
    let shard = &served.open.name;
    let owner = catalog.owners.get(shard);
    if !is_cache && !owner.is_some_and(|owner| view.cluster.lease.holds(owner.lease)) {
        return Err(Unavailable::NoLease.into());
    }
    let part = served.open.part_of(&store.snapshot(), &name, created_ms);
    match action {
        Action::ListObjects(listing) => Ok(with_value(
            &list_objects(shard, store.snapshot(), &part?, listing).await,
        )),
        Action::ListUploads(listing) => Ok(with_value(
            &list_uploads(shard, store.snapshot(), &part?, listing).await?,
        )),
        Action::Read { key, range } => read(served, connection, &part?, &key, range.as_deref()),
        Action::DeleteObjects(entries) => {
            let outcomes = delete::from_store(store, &part?, &entries).await.into_iter();
            let outcomes = outcomes.map(|outcome| outcome.map_err(Refusal::from));
            Ok(with_value(&Vec::from_iter(outcomes)))
        }
        Action::DeleteBucket => {
            if !catalog.deletions.contains_key(&name) {
                return Code::ServiceUnavailable.fail("The bucket's deletion has been called off");
            }
            if let Ok(part) = part {
                delete_part(served, part).await?;
            }
            Ok(with_value(&()))
        }
        Action::Share { gives_up_slack } => {
            let holding = Holding {
                share: served.open.share_of(&name),
                store,
                bucket: &part?,
            };
            Ok(with_value(&holding.report(gives_up_slack).await?))
        }
    }
}

async fn receive(request: &Request, body: &mut Incoming, idle_timeout: Duration) -> Result<Call> {
    let Ok(Ok(received)) = timeout(idle_timeout, Limited::new(body, calls::BYTES_MAX).collect()).await else {
        return Code::IncompleteBody.fail("The call has not arrived whole");
    };
    let encoded = received.to_bytes();
    if request.parameter(calls::HASH_PARAMETER) != Some(&hex::encode(Sha256::digest(&encoded))) {
        return Code::BadDigest.fail("The call does not match its stamp");
    }
    let unknown = |_| Code::NotImplemented.because("A shard's owner is of a release that does not know this call");
    postcard::from_bytes(&encoded).map_err(unknown)
}

/// The head of an answer, and its value as the first piece of its body.
fn begin_answer(value: &impl Serialize) -> (Response, BodyPiece) {
    let encoded = postcard::to_allocvec(value).expect("answers are plain values");
    let head = Response::ok().with(calls::ANSWER_BYTES_HEADER, encoded.len());
    (head, BodyPiece::heap(encoded, None))
}

fn with_value(value: &impl Serialize) -> Response {
    let (head, piece) = begin_answer(value);
    head.with_body(ResponseBody::whole(piece))
}

/// Deletes a bucket in a task of its own, so that the loss is noted even if the caller hangs up.
async fn delete_part<D: Device>(served: &ServedShard<D>, part: Bucket) -> Result<(), StoreError> {
    let store = served.local.store().clone();
    let shard = served.open.clone();
    let deleting = Remote::current().run(async move || {
        let outcome = store.delete_bucket(&part).await;
        shard.note_lost_bucket();
        outcome
    });
    deleting.await
}

/// The rows of a page: its entries, and the first entry under each of its common prefixes.
async fn rows_of<T, I: Iterator<Item = T>>(
    shard: &str,
    bucket: &Bucket,
    listing: Listing,
    seek: impl Fn(&[u8]) -> I,
    key_of: fn(&T) -> &str,
) -> Vec<T> {
    // A cache keeps what it was given while other shards were away, but no request looks for that here.
    let is_at_home = |entry: &T| match &listing.among {
        Some(among) => home_among(among, bucket.name(), key_of(entry)) == Some(shard),
        None => true,
    };
    let query = Query::plain(listing.prefix, listing.delimiter, listing.limit);
    let under_prefix = |entry: &T| key_of(entry).starts_with(&query.prefix);
    let seek_at_home = |from: &[u8]| seek(from).take_while(&under_prefix).filter(&is_at_home);
    let mut page = query.page(&listing.marker, listing.from, seek_at_home, key_of).await;
    page.entries.append(&mut page.folders);
    page.entries
}

async fn list_objects(shard: &str, snapshot: Snapshot, bucket: &Bucket, listing: Listing) -> Vec<RemoteObject> {
    let seek = |from: &[u8]| snapshot.objects(bucket, from);
    let mut rows = Vec::new();
    for object in rows_of(shard, bucket, listing, seek, Object::key).await {
        rows.push(remote(&object, listed_attributes(object.attributes()).into()));
        pace(rows.len()).await;
    }
    rows
}

async fn list_uploads(shard: &str, snapshot: Snapshot, bucket: &Bucket, listing: Listing) -> Result<Vec<RemoteUpload>> {
    let seek = |from: &[u8]| snapshot.uploads(bucket, from);
    let mut rows = Vec::new();
    for upload in rows_of(shard, bucket, listing, seek, Upload::key).await {
        let metadata = Metadata::decode(upload.attributes())?;
        let listed = Metadata {
            owner: metadata.owner,
            checksum_plan: metadata.checksum_plan,
            ..Metadata::default()
        };
        rows.push(RemoteUpload {
            key: upload.key().into(),
            id: upload.id(),
            created_ms: upload.created_ms(),
            attributes: listed.encode(),
        });
        pace(rows.len()).await;
    }
    Ok(rows)
}

fn remote(object: &Object, attributes: Vec<u8>) -> RemoteObject {
    RemoteObject {
        key: object.key().into(),
        modified_ms: object.modified_ms(),
        bytes: object.content.bytes(),
        attributes,
    }
}

fn read<D: Device>(
    served: &ServedShard<D>,
    connection: &Rc<Connection>,
    bucket: &Bucket,
    key: &str,
    wanted: Option<&str>,
) -> Result<Response> {
    let store = served.local.store();
    let object = store.use_object(&store.snapshot(), bucket, key, Use::Load);
    let object = object.ok_or_else(S3Error::no_such_key)?;
    let range = range::for_copy_or_all(wanted, object.content.bytes())?;
    let summary = Metadata::decode_summary(object.attributes())?;
    let (head, first) = begin_answer(&remote(&object, summary.encode()));
    let bytes = first.remaining() as u64 + (range.end - range.start);
    let rest = BodyDownload::new(&served.local, connection, object, range).into_pieces();
    Ok(head.with_body(ResponseBody::streamed(bytes, first, rest)))
}
