//! ListObjects, ListObjectsV2 and ListObjectVersions.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use kantele_runtime::Device;
use kantele_store::Object;

use super::listing::{self, Page, Query};
use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Etag;
use crate::protocol::time;
use crate::protocol::xml::Xml;

struct Listing<'a> {
    query: Query<'a>,
    page: Page<Object>,
    owner: String,
    document: Xml,
}

impl<'a> Listing<'a> {
    async fn new<D: Device>(context: &Context<'a, D>, root: &'static str, marker: &str) -> Result<Self> {
        let (snapshot, query) = (context.store().snapshot(), Query::of(context.request, "max-keys")?);
        let bucket = context.bucket_in(&snapshot, Access::Read)?;
        let page = query
            .page(
                marker,
                listing::after(marker),
                |from| snapshot.objects(&bucket, from),
                Object::key,
            )
            .await;
        let mut document = Xml::new(root);
        document.field("Name", bucket.name()).field("MaxKeys", query.limit);
        Ok(Self {
            owner: context.access_to(&bucket)?.1,
            query,
            page,
            document,
        })
    }

    fn key_field(&mut self, tag: &str, key: Option<&str>) -> &mut Self {
        self.document.optional(tag, key.map(|key| self.query.encoded(key)));
        self
    }

    async fn finish(mut self, tag: &str, with_owner: bool) -> Result<Response> {
        for (count, object) in self.page.entries.iter().enumerate() {
            self.document.element(tag, |entry| {
                entry
                    .field("Key", self.query.encoded(object.key()))
                    .field("LastModified", time::iso_date(object.modified_ms()));
                entry
                    .field("ETag", Etag::of(object.attributes()))
                    .field("Size", object.content.bytes())
                    .field("StorageClass", "STANDARD");
                if tag == "Version" {
                    entry.field("VersionId", "null").field("IsLatest", true);
                }
                if with_owner {
                    entry.person("Owner", &self.owner)
                } else {
                    entry
                }
            });
            listing::pace(count).await;
        }
        Ok(Response::xml(self.query.finish(&mut self.document, &self.page)))
    }
}

pub async fn current<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    match context.request.parameter("list-type") {
        None => first_version(context).await,
        Some("2") => second_version(context).await,
        Some(_) => Code::InvalidArgument.fail("The only list-type is 2"),
    }
}

async fn first_version<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let marker = context.request.parameter("marker").unwrap_or_default();
    let mut listing = Listing::new(context, "ListBucketResult", marker).await?;
    let next = listing.page.next.clone();
    // In this listing alone, clients do not decode the prefix. It is still escaped where XML could not carry it.
    let prefix = listing.query.prefix;
    listing.document.field(
        "Prefix",
        if crate::protocol::xml::is_legal(prefix) {
            prefix.into()
        } else {
            listing.query.encoded(prefix)
        },
    );
    listing
        .key_field("Marker", Some(marker))
        .key_field("NextMarker", next.as_deref());
    listing.finish("Contents", true).await
}

async fn second_version<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let request = context.request;
    let (token, start_after) = (
        request.parameter("continuation-token"),
        request.parameter("start-after"),
    );
    let marker = match token.filter(|token| !token.is_empty()) {
        Some(token) => BASE64_URL_SAFE_NO_PAD
            .decode(token)
            .ok()
            .and_then(|key| String::from_utf8(key).ok()),
        None => Some(start_after.unwrap_or_default().to_owned()),
    };
    let marker = marker.ok_or(Code::InvalidArgument.because("The continuation token provided is incorrect"))?;
    let mut listing = Listing::new(context, "ListBucketResult", &marker).await?;
    listing
        .key_field("Prefix", Some(listing.query.prefix))
        .key_field("StartAfter", start_after);
    let Listing { document, page, .. } = &mut listing;
    document
        .field("KeyCount", page.entries.len() + page.prefixes.len())
        .optional("ContinuationToken", token);
    document.optional(
        "NextContinuationToken",
        page.next.as_ref().map(|key| BASE64_URL_SAFE_NO_PAD.encode(key)),
    );
    listing
        .finish(
            "Contents",
            request
                .parameter("fetch-owner")
                .is_some_and(|value| value.eq_ignore_ascii_case("true")),
        )
        .await
}

pub async fn versions<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let request = context.request;
    let [marker, version] = ["key-marker", "version-id-marker"].map(|name| request.parameter(name).unwrap_or_default());
    super::absent::check_version(Some(version).filter(|version| !version.is_empty()))?;
    let mut listing = Listing::new(context, "ListVersionsResult", marker).await?;
    let next = listing.page.next.clone();
    listing
        .key_field("Prefix", Some(listing.query.prefix))
        .key_field("KeyMarker", Some(marker))
        .key_field("NextKeyMarker", next.as_deref());
    listing
        .document
        .field("VersionIdMarker", version)
        .optional("NextVersionIdMarker", next.map(|_| "null"));
    listing.finish("Version", true).await
}
