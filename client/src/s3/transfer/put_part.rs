//! One request that uploads a window: by token where the server takes one, and else in the body.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::offer::{Moved, offer_window};
use super::tokens::Delivery;
use crate::s3::error::Error;
use crate::s3::http::{S3Request, S3Response, with_retries};
use crate::s3::memory::Span;

const CHECKSUM_HEADER: &str = "x-amz-checksum-crc64nvme";

/// The checksum that an upload's requests carry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UploadChecksum {
    Crc64Nvme,
    None,
}

/// A part, or a whole object, that the server has stored.
pub struct StoredPart {
    pub etag: String,
    /// The CRC64NVME that was sent with the part, in Base64.
    pub checksum: Option<String>,
    /// Why the part went by HTTP, though another transport was chosen.
    pub fallback: Option<String>,
}

fn crc64_nvme(bytes: &[u8]) -> String {
    let crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, bytes);
    BASE64_STANDARD.encode(crc.to_be_bytes())
}

/// Sends a PUT whose payload is the window.
pub fn put_part(window: &Span<'_>, request: S3Request, checksum: UploadChecksum) -> Result<StoredPart, Error> {
    let checksum = match checksum {
        UploadChecksum::Crc64Nvme => Some(crc64_nvme(window.on_host()?.expect("GPU memory gets no checksum"))),
        UploadChecksum::None => None,
    };
    let request = request.optional_header(CHECKSUM_HEADER, checksum.as_ref());
    let (response, fallback) = match offer_window(window, &request, None)? {
        Delivery::ByWindow(Moved { response, bytes }) => {
            if bytes != window.len() {
                return Err(Error::Protocol("it stored another number of bytes than it was given"));
            }
            (response, None)
        }
        Delivery::NeedsBody { fallback_reason, .. } => (send_in_body(window, &request)?, fallback_reason),
    };
    let Some(etag) = response.header("etag") else {
        return Err(Error::Protocol("an upload has no ETag"));
    };
    Ok(StoredPart {
        etag: etag.into(),
        checksum,
        fallback,
    })
}

fn send_in_body<'a>(window: &Span<'a>, request: &S3Request) -> Result<S3Response<'a>, Error> {
    let http = &window.link().http;
    if let Some(body) = window.on_host()?.filter(|_| !window.can_shrink()) {
        return with_retries(|| http.send_once(request, body));
    }
    let mut copy = vec![0; window.len()];
    window.read(0, &mut copy)?;
    with_retries(|| http.send_once(request, &copy))
}
