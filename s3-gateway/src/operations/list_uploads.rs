//! ListMultipartUploads.

use kantele_runtime::Device;
use kantele_store::{Snapshot, Upload};

use super::listing::{self, Query};
use super::multipart::{self, UploadId};
use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::time;
use crate::protocol::xml::Xml;

pub async fn list<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let (request, snapshot) = (context.request, context.store().snapshot());
    let (bucket, query) = (
        context.bucket_in(&snapshot, Access::Read)?,
        Query::of(request, "max-uploads")?,
    );
    let [marker, id_marker] =
        ["key-marker", "upload-id-marker"].map(|name| request.parameter(name).unwrap_or_default());
    let from = match (marker, id_marker) {
        ("", _) => Vec::new(),
        (key, "") => Snapshot::upload_position(key, u64::MAX),
        (key, id) => {
            let UploadId(id) =
                UploadId::parse(id).ok_or(Code::InvalidArgument.because("upload-id-marker is not an upload id"))?;
            Snapshot::upload_position(key, id.saturating_add(1))
        }
    };
    let page = query
        .page(marker, from, |from| snapshot.uploads(&bucket, from), Upload::key)
        .await;
    drop(snapshot);

    let (mut document, owner) = (Xml::new("ListMultipartUploadsResult"), context.access_to(&bucket)?.1);
    document
        .field("Bucket", bucket.name())
        .field("Prefix", query.encoded(query.prefix))
        .field("MaxUploads", query.limit);
    document
        .field("KeyMarker", query.encoded(marker))
        .field("UploadIdMarker", id_marker);
    document.optional("NextKeyMarker", page.next.as_deref().map(|key| query.encoded(key)));
    let last = page
        .entries
        .last()
        .filter(|upload| page.next.as_deref() == Some(upload.key()));
    document.optional("NextUploadIdMarker", last.map(|upload| UploadId(upload.id())));
    for (count, upload) in page.entries.iter().enumerate() {
        let metadata = Metadata::decode(upload.attributes())?;
        document.element("Upload", |entry| {
            entry
                .field("Key", query.encoded(upload.key()))
                .field("Initiated", time::iso_date(upload.created_ms()));
            multipart::describe(entry, upload, &metadata, &owner)
        });
        listing::pace(count).await;
    }
    Ok(Response::xml(query.finish(&mut document, &page)))
}
