//! ListBuckets, which lists the buckets that the user owns or has been granted.

use kantele_runtime::{to_usize, yield_now};

use crate::budget::Charge;
use crate::context::Errand;
use crate::http::Response;
use crate::operations::access;
use crate::operations::directory::{BucketFacts, Directory};
use crate::operations::rules::listing::{self, TOKEN_PREFIX};
use crate::operations::rules::pacing::ENTRIES_PER_SLICE;
use crate::protocol::error::{Code, Result};
use crate::protocol::time;
use crate::protocol::xml::Xml;
use crate::transport::body::{Rows, long_xml_response};

const PAGE_MAX: usize = 10_000;
/// A connection's own charge covers a page with this many buckets.
const BUCKETS_COVERED: usize = 1024;

struct BucketPage<B> {
    buckets: Vec<B>,
    /// The first bucket of the next page, if there is one.
    next: Option<B>,
    /// Covers `buckets`, if they are many.
    reservation: Option<Charge>,
}

impl<B> BucketPage<B> {
    fn empty() -> Self {
        Self {
            buckets: Vec::new(),
            next: None,
            reservation: None,
        }
    }
}

pub async fn list(errand: &Errand<'_>, directory: &impl Directory) -> Result<Response> {
    let request = errand.request;
    let limit = request.number("max-buckets")?.map_or(PAGE_MAX, to_usize);
    if !(1..=PAGE_MAX).contains(&limit) {
        return Code::InvalidArgument.fail(format!("max-buckets must be between 1 and {PAGE_MAX}"));
    }
    let prefix = request.parameter("prefix");
    let region = errand.settings.options.region_of_buckets().to_owned();
    let page = match request.parameter("bucket-region") {
        Some(wanted) if !wanted.is_empty() && wanted != region => BucketPage::empty(),
        _ => find_page(errand, directory, prefix.unwrap_or_default(), limit).await?,
    };
    let next_token = page.next.map(|bucket| format!("{TOKEN_PREFIX}{}", bucket.name()));

    let mut document = Xml::new("ListAllMyBucketsResult");
    document.person("Owner", errand.user.name()).open("Buckets");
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
    long_xml_response(errand.connection, document, rows.holding(page.reservation), write_end).await
}

/// The page that starts at the name in the request's token.
async fn find_page<T: Directory>(
    errand: &Errand<'_>,
    directory: &T,
    prefix: &str,
    limit: usize,
) -> Result<BucketPage<T::Bucket>> {
    let mut page = BucketPage::empty();
    let mut from = listing::continuation(errand.request).max(prefix).to_owned();
    loop {
        let mut slice = directory.slice(&from, ENTRIES_PER_SLICE);
        slice.retain(|bucket| bucket.name().starts_with(prefix));
        let Some(last) = slice.last() else { return Ok(page) };
        from = format!("{}\0", last.name());
        for bucket in slice {
            if !access::user_sees(errand, &bucket)? {
                continue;
            }
            if page.buckets.len() == limit {
                page.next = Some(bucket);
                return Ok(page);
            }
            if page.buckets.len() == BUCKETS_COVERED {
                page.reservation = Some(errand.reserve(limit * size_of::<T::Bucket>()).await?);
                page.buckets.reserve_exact(limit - BUCKETS_COVERED);
            }
            page.buckets.push(bucket);
        }
        yield_now().await;
    }
}
