//! ListMultipartUploads.

use kantele_runtime::Device;
use kantele_store::{Snapshot, Upload};

use crate::budget::Charge;
use crate::context::{Context, Errand};
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::listing::{Page, Query};
use crate::operations::rules::uploads::{self, UploadId};
use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;
use crate::protocol::store_terms::UploadFacts;
use crate::protocol::time;
use crate::protocol::xml::Xml;
use crate::transport::body::{Rows, long_xml_response};

/// The arguments of a listing of uploads.
pub struct UploadListing<'a> {
    pub query: Query,
    pub key_marker: &'a str,
    id_marker: &'a str,
    /// Where the index puts the markers.
    pub from: Vec<u8>,
}

/// Answers from the request's store.
pub async fn list<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    let listing = UploadListing::of(context.request)?;
    let page = {
        let snapshot = context.store().snapshot();
        let seek = |from: &[u8]| snapshot.uploads(bucket, from);
        let from = listing.from.clone();
        listing.query.page(listing.key_marker, from, seek, Upload::key).await
    };
    listing.answer(context, bucket.owner(), page, None).await
}

impl<'a> UploadListing<'a> {
    pub fn of(request: &'a Request) -> Result<Self> {
        let key_marker = request.parameter("key-marker").unwrap_or_default();
        let id_marker = request.parameter("upload-id-marker").unwrap_or_default();
        Ok(Self {
            query: Query::of(request, "max-uploads")?,
            key_marker,
            id_marker,
            from: position_behind(key_marker, id_marker)?,
        })
    }

    /// Answers with a page of a bucket that has this owner. The reservation covers the page, if that needs one.
    pub async fn answer<T: UploadFacts + 'static>(
        self,
        errand: &Errand<'_>,
        owner: &str,
        page: Page<T>,
        reservation: Option<Charge>,
    ) -> Result<Response> {
        let query = self.query;
        let mut document = Xml::new("ListMultipartUploadsResult");
        document
            .field("Bucket", &errand.request.bucket)
            .field("Prefix", query.encoded(&query.prefix))
            .field("MaxUploads", query.limit)
            .field("KeyMarker", query.encoded(self.key_marker))
            .field("UploadIdMarker", self.id_marker)
            .optional("NextKeyMarker", page.next.as_deref().map(|key| query.encoded(key)))
            .optional("NextUploadIdMarker", next_id_marker(&page));

        let owner = owner.to_owned();
        let rows = Rows::new(page.rows() + 1, move |xml, index| {
            query.write_row(xml, &page, index, T::key, |xml, upload| {
                xml.open("Upload")
                    .field("Key", query.encoded(upload.key()))
                    .field("Initiated", time::iso_date(upload.created_ms()));
                uploads::describe(xml, upload, &owner)?;
                xml.close("Upload");
                Ok(())
            })
        });
        long_xml_response(errand.connection, document, rows.holding(reservation), |_| {}).await
    }
}

/// Where in the index the uploads start that come behind the markers. Without an id, that is behind all of the key's.
fn position_behind(key_marker: &str, id_marker: &str) -> Result<Vec<u8>> {
    if key_marker.is_empty() {
        return Ok(Vec::new());
    }
    if id_marker.is_empty() {
        return Ok(Snapshot::upload_position(key_marker, u64::MAX));
    }
    match UploadId::parse(id_marker) {
        Some(UploadId(id)) => Ok(Snapshot::upload_position(key_marker, id.saturating_add(1))),
        None => Code::InvalidArgument.fail("upload-id-marker is not an upload id"),
    }
}

/// The id of the page's last upload, if more follow and the page does not end in a common prefix.
fn next_id_marker(page: &Page<impl UploadFacts>) -> Option<UploadId> {
    let last = page.entries.last()?;
    let ends_the_page = page.next.as_deref() == Some(last.key());
    ends_the_page.then(|| UploadId(last.id()))
}
