//! Having a request that is about no key authorised by the catalog, and calling its handler.

use kantele_placement::names::SHARD_BATCHES;

use super::{buckets, deletion, listing};
use crate::cluster::Neighbours;
use crate::context::Errand;
use crate::http::Response;
use crate::operations::access::authorise_in_catalog;
use crate::operations::dispatch::check_leading_arguments;
use crate::operations::handlers::list_objects::ObjectListing;
use crate::operations::handlers::{self, absent, acl, delete, lifecycle, list_buckets, tagging};
use crate::operations::operation::{ForUser, Needs, OnBucket};
use crate::protocol::auth::Access;
use crate::protocol::error::{Code, Result};
use crate::transport::body::RequestBody;
use crate::transport::window;

pub async fn run(
    errand: &Errand<'_>,
    neighbours: Neighbours<'_>,
    engine: &kantele_rdma::LocalEngine,
    body: &mut RequestBody<'_>,
    needs: Needs<'_>,
) -> Result<Response> {
    let request = errand.request;
    let view = neighbours.view;
    let (needed, handler) = match needs {
        Needs::User(ForUser::DescribeTransports) => return Ok(window::describe_transports(engine, SHARD_BATCHES)),
        Needs::User(ForUser::CreateBucket) => return buckets::create(errand, view, body).await,
        Needs::User(ForUser::ListBuckets) => {
            view.require_current()?;
            return list_buckets::list(errand, &*view.catalog).await;
        }
        Needs::Bucket(needed, handler) => (needed, Some(handler)),
        // A request about a key comes here only to be told that its bucket does not exist.
        Needs::Object(..) | Needs::Upload(..) | Needs::CopyToObject | Needs::CopyToPart => (Access::Own, None),
    };
    let bucket = match authorise_in_catalog(errand, view, &request.bucket, needed) {
        Ok(bucket) => bucket,
        Err(refusal) => {
            check_leading_arguments(request, body, needs)?;
            return Err(refusal);
        }
    };

    match handler {
        Some(OnBucket::Head) => Ok(handlers::buckets::describe(errand, bucket.is_cache)),
        Some(OnBucket::GetLocation) => Ok(handlers::buckets::location(errand)),
        Some(OnBucket::Delete) => deletion::of_bucket(neighbours, bucket).await,
        Some(OnBucket::GetAcl) => Ok(acl::private_to(&bucket.owner)),
        Some(OnBucket::PutAcl) => acl::accept_private(errand, body, &bucket.owner).await,
        Some(OnBucket::AbsentFeature(name)) => absent::feature(request, name),

        Some(OnBucket::GetTags) => tagging::answer_for_bucket(errand, bucket.tags.clone()).await,
        Some(OnBucket::PutTags) => buckets::set_tags(view, bucket, tagging::read_for_bucket(errand, body).await?).await,
        Some(OnBucket::DeleteTags) => buckets::set_tags(view, bucket, Vec::new()).await,
        Some(OnBucket::GetLifecycle) => lifecycle::answer(errand, bucket.clone(), |bucket| &bucket.rules).await,
        Some(OnBucket::PutLifecycle) => {
            lifecycle::accept(errand, body, async |rules| {
                buckets::set_rules(view, bucket, rules).await
            })
            .await
        }
        Some(OnBucket::DeleteLifecycle) => {
            buckets::set_rules(view, bucket, &[]).await?;
            Ok(Response::no_content())
        }

        Some(OnBucket::ListObjects) => {
            listing::of_objects(errand, neighbours, bucket, ObjectListing::of_objects(request)?).await
        }
        Some(OnBucket::ListVersions) => {
            listing::of_objects(errand, neighbours, bucket, ObjectListing::of_versions(request)?).await
        }
        Some(OnBucket::ListUploads) => listing::of_uploads(errand, neighbours, bucket).await,
        Some(OnBucket::DeleteObjects) => {
            let on_shards = async |entries: &[_]| deletion::of_objects(neighbours, bucket, entries).await;
            delete::answer_list(errand, body, on_shards).await
        }
        _ => Code::InternalError.fail("A request about a key has not been taken to its shard"),
    }
}
