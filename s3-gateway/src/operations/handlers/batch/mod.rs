//! Batches: Kantele's own requests about many keys of one bucket. `docs/batches.md` describes them.
//!
//! Invariants:
//! - The whole manifest has been parsed before anything is done, so a malformed batch changes nothing.
//! - What concerns one key or its pieces fails that key alone. What concerns the way to the client, or the store as a
//!   whole, fails the request.
//! - Every loop over the keys lets other tasks run.

mod get;
mod intake;
mod items;
mod keys;
mod lanes;
mod put;

use kantele_batch::Kind;
use kantele_placement::names::ANY_KEYS_PARAMETER;
use kantele_runtime::Device;

use self::items::Batch;
use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::transport::batch::BatchBody;
use crate::transport::body::RequestBody;
use crate::transport::window::Failure;

pub async fn run<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    bucket: &AuthorisedBucket,
    kind: Kind,
) -> Result<Response, Failure> {
    let (manifest, mut body) = BatchBody::open(context, body, kind).await?;
    let batch = Batch::parse(kind, &manifest).await?;
    if let Some(visit) = context.visit
        && !(visit.bucket.is_cache && context.request.has(ANY_KEYS_PARAMETER))
    {
        batch.require_keys_of(visit).await?;
    }
    let has_values_in_body = kind == Kind::Put && batch.memories.is_none();
    if !has_values_in_body {
        body.expect_end().await?;
    }
    match kind {
        Kind::Lookup => Ok(keys::look_up(context, bucket, &batch.items).await?),
        Kind::Delete => Ok(keys::delete(context, bucket, &batch.items).await),
        Kind::Get => get::values(context, bucket, &batch, body.into_reservation()).await,
        Kind::Put => put::values(context, bucket, &batch, &mut body).await,
    }
}
