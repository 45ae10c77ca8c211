//! Telling a client by which transports this target reaches a window.

use std::path::Path;

use kantele_token::discovery;
use percent_encoding::percent_encode;

use crate::http::Response;
use crate::protocol::request::{ESCAPED_IN_PATH, Request};

/// Whether a request names the object that stands for this question.
pub fn is_discovery(request: &Request) -> bool {
    request.bucket == discovery::BUCKET && request.key == discovery::KEY
}

/// `batches` names the kind of batches that the target serves.
pub fn describe_transports(engine: &kantele_rdma::LocalEngine, batches: &str) -> Response {
    let mut response = Response::ok()
        .with(discovery::FEATURES, [batches, discovery::FENCED_SHM].join(","))
        .with(discovery::DIALECTS, engine.dialects().join(","));
    let mtus: Vec<String> = engine.mtus().iter().map(u32::to_string).collect();
    if !mtus.is_empty() {
        response = response.with(discovery::MTUS, mtus.join(","));
    }
    response.with_optional(discovery::SOCKET, engine.shm_socket().as_deref().map(escaped))
}

fn escaped(path: &Path) -> String {
    percent_encode(path.as_os_str().as_encoded_bytes(), ESCAPED_IN_PATH).to_string()
}
