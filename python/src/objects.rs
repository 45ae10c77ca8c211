//! The calls of a session that only `fsspec` and listings need, and their results.

use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use kantele_client::s3::{Client, Error, Listing, StreamedUpload};
use pyo3::prelude::*;

use crate::call::{Finisher, finisher};

/// A multipart upload that has been begun. Its calls take turns.
#[pyclass(frozen, module = "kantele._native")]
pub struct Upload {
    pub bucket: String,
    pub key: String,
    pub upload: Arc<Mutex<StreamedUpload>>,
}

/// Gives the objects as key, size, ETag and time; the prefixes; and where the listing goes on.
pub fn list(client: &Client, bucket: &str, listing: &Listing) -> Result<Finisher, Error> {
    let page = client.list(bucket, listing)?;
    let mut objects = Vec::with_capacity(page.objects.len());
    for object in page.objects {
        let modified = object.modified.duration_since(UNIX_EPOCH).unwrap_or_default();
        objects.push((object.key, object.bytes, object.etag, modified.as_secs_f64()));
    }
    Ok(finisher((objects, page.prefixes, page.next)))
}
