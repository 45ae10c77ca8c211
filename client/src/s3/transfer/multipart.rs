//! The requests of a multipart upload.

use std::time::Duration;

use http::Method;
use serde::Deserialize;

use super::object::ObjectCall;
use super::put_part::{StoredPart, UploadChecksum};
use crate::s3::control::{self, Control};
use crate::s3::error::Error;
use crate::s3::http::{S3Request, with_retries};

/// How long a call that has been cancelled, or is overdue, waits for the answer to its abort.
const LATE_ABORT_TIMEOUT: Duration = Duration::from_millis(200);

/// The answer to CreateMultipartUpload.
#[derive(Deserialize)]
struct CreatedUpload {
    #[serde(rename = "UploadId")]
    id: String,
}

/// The answer to CompleteMultipartUpload.
#[derive(Deserialize)]
struct CompletedUpload {
    #[serde(rename = "ETag")]
    etag: String,
}

/// A multipart upload of a call's object.
pub struct Multipart<'a> {
    pub call: &'a ObjectCall<'a>,
    pub id: String,
}

impl<'a> Multipart<'a> {
    pub fn create(call: &'a ObjectCall<'a>, checksum: UploadChecksum) -> Result<Self, Error> {
        let mut create = call.request(Method::POST).parameter("uploads", "");
        if checksum == UploadChecksum::Crc64Nvme {
            create = create.header("x-amz-checksum-algorithm", "CRC64NVME");
        }
        let created: CreatedUpload = call.link.http.call(&create)?.document()?;
        Ok(Self { call, id: created.id })
    }

    fn request(&self, method: Method) -> S3Request {
        self.call.request(method).parameter("uploadId", &self.id)
    }

    /// The request that uploads the part with this number, counted from 1.
    pub fn part_request(&self, number: usize) -> S3Request {
        self.request(Method::PUT).parameter("partNumber", &number.to_string())
    }

    /// Makes the object of these parts, and returns its ETag.
    pub fn complete(&self, parts: &[StoredPart]) -> Result<String, Error> {
        let request = self.request(Method::POST);
        let manifest = manifest(parts);
        let send = || self.call.link.http.send_once(&request, manifest.as_bytes())?.document();
        let completed: CompletedUpload = with_retries(send)?;
        Ok(completed.etag)
    }

    /// Tries once to end the upload. If that fails, the upload expires on the server.
    pub fn abort(&self) {
        let control = match control::check() {
            Ok(()) => control::current(),
            Err(_) => Some(Control::new(Some(LATE_ABORT_TIMEOUT))),
        };
        let _ = control::under(control, || {
            self.call.link.http.send_once(&self.request(Method::DELETE), &[])
        });
    }
}

/// The body of CompleteMultipartUpload.
fn manifest(parts: &[StoredPart]) -> String {
    let mut xml = String::from("<CompleteMultipartUpload>");
    for (number, part) in (1..).zip(parts) {
        let etag = quick_xml::escape::escape(&part.etag);
        xml += &format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag>");
        if let Some(checksum) = &part.checksum {
            xml += &format!("<ChecksumCRC64NVME>{checksum}</ChecksumCRC64NVME>");
        }
        xml += "</Part>";
    }
    xml + "</CompleteMultipartUpload>"
}
