//! The server's answer to a request.

use std::io::Read;

use serde::de::DeserializeOwned;

use super::endpoint::ServerUrl;
use crate::s3::error::Error;
use crate::s3::limits::to_usize;

/// The longest XML body that is read. A page of 1,000 of the longest keys takes about half.
const DOCUMENT_BYTES_MAX: u64 = 8 << 20;

/// S3's `Error` document. Any other text reads as one with empty fields.
#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorDocument {
    code: String,
    message: String,
}

/// A response with a status of success, whose body has not been read yet.
pub struct S3Response<'a> {
    response: http::Response<ureq::BodyReader<'static>>,
    /// The server is named in the error if the body breaks off.
    server: &'a ServerUrl,
}

impl<'a> S3Response<'a> {
    /// Accepts a response with a status of success, and turns any other into the error that it describes.
    pub(super) fn accept(response: http::Response<ureq::Body>, server: &'a ServerUrl) -> Result<Self, Error> {
        let response = response.map(ureq::Body::into_reader);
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
        self.read_exact(&mut target[..length])?;
        self.finish()?;
        Ok(length)
    }

    /// Fills `target` with the next bytes of the body.
    pub fn read_exact(&mut self, target: &mut [u8]) -> Result<(), Error> {
        let read = self.response.body_mut().read_exact(target);
        read.map_err(|cause| self.server.unanswered(cause))
    }

    /// Checks that the body has ended. Only a read at its end gives the connection back for reuse.
    pub fn finish(&mut self) -> Result<(), Error> {
        match self.response.body_mut().read(&mut [0]) {
            Ok(0) => Ok(()),
            Ok(_) => Err(Error::Protocol("its body is longer than it should be")),
            Err(cause) => Err(self.server.unanswered(cause)),
        }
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
        let mut bytes = Vec::new();
        let read = self
            .response
            .body_mut()
            .take(DOCUMENT_BYTES_MAX)
            .read_to_end(&mut bytes);
        read.map_err(|cause| self.server.unanswered(cause))?;
        Ok(String::from_utf8_lossy(&bytes).into())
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
