//! Finding a batch's objects, and the batches that move no values: lookups and deletes.

use kantele_batch::Done;
use kantele_runtime::{Device, yield_now};
use kantele_store::{Change, Object, Use};

use super::items::Item;
use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::change_list::commit_each;
use crate::operations::rules::pacing::pace;
use crate::protocol::error::{Result, S3Error};
use crate::transport::batch::Answer;

/// So many keys are looked up together, between two yields.
const KEYS_PER_SLICE: usize = 32;

/// Gives `take` each item with its object, in order. All objects come from one snapshot.
pub async fn find_each<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    items: &[Item<'_>],
    purpose: Use,
    mut take: impl FnMut(&Item<'_>, Result<Object>),
) -> Result<()> {
    let view = bucket.view(context).await?;
    for slice in items.chunks(KEYS_PER_SLICE) {
        let keys: Vec<_> = slice.iter().map(Item::key).collect();
        let valid_keys: Vec<&str> = keys.iter().flatten().copied().collect();
        let mut objects = view.use_objects(&valid_keys, purpose).into_iter();
        for (item, key) in slice.iter().zip(keys) {
            take(
                item,
                key.and_then(|_| objects.next().flatten().ok_or_else(S3Error::no_such_key)),
            );
        }
        yield_now().await;
    }
    Ok(())
}

pub async fn look_up<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    items: &[Item<'_>],
) -> Result<Response> {
    let mut answer = Answer::default();
    let add_size = |_: &Item<'_>, found: Result<Object>| match found {
        Ok(object) => answer.add_done(Done {
            object_bytes: object.content.bytes(),
            ..Done::default()
        }),
        Err(error) => answer.add_error(&error),
    };
    find_each(context, bucket, items, Use::Lookup, add_size).await?;
    Ok(answer.into_response())
}

pub async fn delete<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket, items: &[Item<'_>]) -> Response {
    let change_of = |item: &Item<'_>| Ok(Change::delete_object(bucket, item.key()?, None));
    let outcomes = commit_each(context.store(), items, change_of).await;
    let mut answer = Answer::default();
    for (index, outcome) in outcomes.into_iter().enumerate() {
        match outcome {
            Ok(()) => answer.add_done(Done::default()),
            Err(error) => answer.add_error(&error),
        }
        pace(index).await;
    }
    answer.into_response()
}
