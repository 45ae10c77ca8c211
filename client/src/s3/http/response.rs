//! The server's answer to a request.

use std::io::Read;

use serde::de::DeserializeOwned;

use super::endpoint::ServerUrl;
use crate::s3::error::Error;
use crate::s3::limits::to_usize;

/// The longest XML body that is read.
const DOCUMENT_BYTES_MAX: u64 = 1 << 20;

/// S3's `Error` document. Any other text reads as one with empty fields.
#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorDocument {
    code: String,
    message: String,
}

/// A response with a status of success, whose body has not been read yet.
pub struct S3Response<'a> {
    response: http::Response<ureq::Body>,
    /// The server is named in the error if the body breaks off.
    server: &'a ServerUrl,
}

impl<'a> S3Response<'a> {
    /// Accepts a response with a status of success, and turns any other into the error that it describes.
    pub(super) fn accept(response: http::Response<ureq::Body>, server: &'a ServerUrl) -> Result<Self, Error> {
        let mut this = Self { response, server };
        if this.response.status().is_success() {
            return Ok(this);
        }
        let text = this.read_text()?;
        let document = quick_xml::de::from_str(&text).unwrap_or_default();
        Err(this.refusal(document))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub fn content_length(&self) -> Option<u64> {
        self.header("content-length")?.parse().ok()
    }

    /// Reads the body into the start of `target`, and returns the body's length.
    pub fn read_into(&mut self, target: &mut [u8]) -> Result<usize, Error> {
        let length = match self.content_length().map(to_usize) {
            Some(length) if length <= target.len() => length,
            _ => return Err(Error::Protocol("its body has no length, or is longer than the range")),
        };
        let unanswered = |cause| self.server.unanswered(cause);
        let mut body = self.response.body_mut().as_reader();
        body.read_exact(&mut target[..length]).map_err(unanswered)?;
        // Only a read at the body's end gives the connection back for reuse.
        let _nothing = body.read(&mut [0]).map_err(unanswered)?;
        Ok(length)
    }

    /// Reads the body as an XML document.
    pub fn document<T: DeserializeOwned>(mut self) -> Result<T, Error> {
        let text = self.read_text()?;
        // CompleteMultipartUpload may report an error under a status of success.
        let error: ErrorDocument = quick_xml::de::from_str(&text).unwrap_or_default();
        if !error.code.is_empty() {
            return Err(self.refusal(error));
        }
        quick_xml::de::from_str(&text).map_err(|_| Error::Protocol("its XML lacks a field"))
    }

    fn read_text(&mut self) -> Result<String, Error> {
        let body = self.response.body_mut().with_config().limit(DOCUMENT_BYTES_MAX);
        body.read_to_string().map_err(|cause| self.server.unanswered(cause))
    }

    /// The error for this response. Where there is no S3 code, as in an answer to HEAD, the status's name stands in.
    fn refusal(&self, document: ErrorDocument) -> Error {
        let status = self.response.status();
        let code = if document.code.is_empty() {
            status.canonical_reason().unwrap_or_default().into()
        } else {
            document.code
        };
        Error::Service {
            status: status.as_u16(),
            code,
            message: document.message,
        }
    }
}
