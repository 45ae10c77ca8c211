//! ListBuckets, which lists the buckets that the user owns or has been granted.

use kantele_runtime::{Device, to_usize, yield_now};
use kantele_store::Bucket;

use crate::budget::Charge;
use crate::context::Context;
use crate::http::Response;
use crate::operations::access;
use crate::operations::rules::listing::{self, TOKEN_PREFIX};
use crate::operations::rules::pacing::ENTRIES_PER_SLICE;
use crate::protocol::error::{Code, Result};
use crate::protocol::time;
use crate::protocol::xml::Xml;
use crate::transport::body::{Rows, long_xml_response};

const PAGE_MAX: usize = 10_000;
/// A connection's own charge covers a page with this many buckets.
const BUCKETS_COVERED: usize = 1024;

#[derive(Default)]
struct BucketPage {
    buckets: Vec<Bucket>,
    /// The first bucket of the next page, if there is one.
    next: Option<Bucket>,
    /// Covers `buckets`, if they are many.
    reservation: Option<Charge>,
}

pub async fn list<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let request = context.request;
    let limit = request.number("max-buckets")?.map_or(PAGE_MAX, to_usize);
    if !(1..=PAGE_MAX).contains(&limit) {
        return Code::InvalidArgument.fail(format!("max-buckets must be between 1 and {PAGE_MAX}"));
    }
    let prefix = request.parameter("prefix");
    let region = context.settings.options.region_of_buckets().to_owned();
    let page = match request.parameter("bucket-region") {
        Some(wanted) if !wanted.is_empty() && wanted != region => BucketPage::default(),
        _ => {
            find_page(
                context,
                prefix.unwrap_or_default(),
                listing::continuation(request),
                limit,
            )
            .await?
        }
    };
    let next_token = page.next.map(|bucket| format!("{TOKEN_PREFIX}{}", bucket.name()));

    let mut document = Xml::new("ListAllMyBucketsResult");
    document.person("Owner", context.user.name()).open("Buckets");
    let buckets = page.buckets;
    let rows = Rows::new(buckets.len(), move |xml, index| {
        let bucket = &buckets[index];
        xml.open("Bucket")
            .field("Name", bucket.name())
            .field("CreationDate", time::iso_date(bucket.created_ms()))
            .field("BucketRegion", &region)
            .close("Bucket");
        Ok(())
    });
    let write_end = |xml: &mut Xml| {
        xml.close("Buckets")
            .optional("ContinuationToken", next_token)
            .optional("Prefix", prefix);
    };
    long_xml_response(context.connection, document, rows.holding(page.reservation), write_end).await
}

/// The page that starts at the name `token`.
async fn find_page<D: Device>(context: &Context<'_, D>, prefix: &str, token: &str, limit: usize) -> Result<BucketPage> {
    let mut page = BucketPage::default();
    let mut from = token.max(prefix).to_owned();
    loop {
        let slice = next_slice(context, prefix, &from);
        let Some(last) = slice.last() else { return Ok(page) };
        from = format!("{}\0", last.name());
        for bucket in slice {
            if !access::user_sees(context, &bucket)? {
                continue;
            }
            if page.buckets.len() == limit {
                page.next = Some(bucket);
                return Ok(page);
            }
            if page.buckets.len() == BUCKETS_COVERED {
                page.reservation = Some(context.reserve(limit * size_of::<Bucket>()).await?);
                page.buckets.reserve_exact(limit - BUCKETS_COVERED);
            }
            page.buckets.push(bucket);
        }
        yield_now().await;
    }
}

/// Each slice has a snapshot of its own, since one that was held while the request waits would pin deleted objects.
fn next_slice<D: Device>(context: &Context<'_, D>, prefix: &str, from: &str) -> Vec<Bucket> {
    let snapshot = context.store().snapshot();
    let buckets = snapshot.buckets(from);
    buckets
        .take_while(|bucket| bucket.name().starts_with(prefix))
        .take(ENTRIES_PER_SLICE)
        .collect()
}
