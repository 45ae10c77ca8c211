//! Asking a server which transports it has.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use http::Method;
use kantele_placement::names::SHARD_BATCHES;
use kantele_token::discovery;
use percent_encoding::percent_decode_str;

use crate::s3::error::Error;
use crate::s3::http::{HttpClient, S3Request};

const SERVICE_UNAVAILABLE: u16 = 503;

/// The transports that a Kantele target says it has. For any other server, every field is empty.
#[derive(Default)]
pub struct ServerTransports {
    /// The Unix socket through which memory is shared with the server.
    pub shm_socket: Option<PathBuf>,
    /// The names of the server's RDMA dialects, as a list in one text.
    dialects: String,
    /// The MTUs of the server's RDMA devices, in bytes.
    pub mtus: Vec<u32>,
    pub has_batches: bool,
    pub has_fenced_shm: bool,
}

impl ServerTransports {
    pub fn has_rdma(&self) -> bool {
        !self.dialects.is_empty()
    }

    pub fn has_rdma_without_dc(&self) -> bool {
        self.has_rdma() && !self.dialects.contains("dc")
    }
}

/// Whether an S3 error code means that no request with these keys can succeed.
fn blames_the_keys(code: &str) -> bool {
    code == "InvalidAccessKeyId" || code == "SignatureDoesNotMatch"
}

fn decode_path(text: &str) -> PathBuf {
    let bytes = percent_decode_str(text).collect();
    OsString::from_vec(bytes).into()
}

/// Asks the server for its transports, by reading an object that only a Kantele target has.
pub fn discover(http: &HttpClient) -> Result<ServerTransports, Error> {
    let request = S3Request::new(Method::GET, discovery::BUCKET, discovery::KEY);
    let response = match http.call(&request) {
        Ok(response) => response,
        // A target whose store is not open yet must not be taken for another server.
        Err(error) if error.has_status(SERVICE_UNAVAILABLE) => return Err(error),
        Err(Error::Service { code, .. }) if !blames_the_keys(&code) => return Ok(ServerTransports::default()),
        Err(error) => return Err(error),
    };
    let mtus = response.header(discovery::MTUS).unwrap_or_default();
    let features = response.header(discovery::FEATURES).unwrap_or_default();
    let has_feature = |wanted| features.split(',').any(|feature| feature == wanted);
    Ok(ServerTransports {
        has_batches: has_feature(discovery::BATCHES) || has_feature(SHARD_BATCHES),
        has_fenced_shm: has_feature(discovery::FENCED_SHM),
        shm_socket: response.header(discovery::SOCKET).map(decode_path),
        dialects: response.header(discovery::DIALECTS).unwrap_or_default().into(),
        mtus: mtus.split(',').filter_map(|mtu| mtu.parse().ok()).collect(),
    })
}
