//! The batches that move no values: lookups and deletes.

use kantele_batch::Done;
use kantele_runtime::Device;
use kantele_store::{Change, Use};

use super::items::Item;
use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::change_list::commit_each;
use crate::operations::rules::pacing::pace;
use crate::protocol::error::Result;
use crate::transport::batch::Answer;

pub async fn look_up<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    items: &[Item<'_>],
) -> Result<Response> {
    let view = bucket.view(context).await?;
    let mut answer = Answer::default();
    for (index, item) in items.iter().enumerate() {
        match item.key().and_then(|key| view.use_object(key, Use::Lookup)) {
            Ok(object) => answer.add_done(Done {
                object_bytes: object.content.bytes(),
                ..Done::default()
            }),
            Err(error) => answer.add_error(&error),
        }
        pace(index).await;
    }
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
