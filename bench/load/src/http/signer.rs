//! SigV4 for requests that differ only in their paths.
//!
//! A general signer takes longer than a fast server takes to answer. This one prepares all but two hashes.

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use time::OffsetDateTime;

const SIGNED_HEADERS: &str = "host;x-amz-content-sha256;x-amz-date";
const PAYLOAD: &str = "UNSIGNED-PAYLOAD";

pub struct Signer {
    /// What follows the path in the canonical request.
    canonical_tail: String,
    /// It has taken the string to sign, up to the hash of the canonical request.
    started_signature: Hmac<Sha256>,
    /// The header lines, up to the signature.
    headers: String,
}

fn keyed(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

impl Signer {
    /// Every request bears the time of this call, which servers accept for 15 minutes.
    pub fn new(host: &str, access_key: &str, secret_key: &str) -> Self {
        let now = OffsetDateTime::now_utc();
        let day = format!("{:04}{:02}{:02}", now.year(), u8::from(now.month()), now.day());
        let moment = format!("{day}T{:02}{:02}{:02}Z", now.hour(), now.minute(), now.second());
        let scope = format!("{day}/us-east-1/s3/aws4_request");

        let mut key = format!("AWS4{secret_key}").into_bytes();
        for step in scope.split('/') {
            key = keyed(&key).chain_update(step).finalize().into_bytes().to_vec();
        }

        let canonical_headers = format!("host:{host}\nx-amz-content-sha256:{PAYLOAD}\nx-amz-date:{moment}\n");
        let mut headers = format!("x-amz-content-sha256: {PAYLOAD}\r\nx-amz-date: {moment}\r\n");
        headers += &format!("authorization: AWS4-HMAC-SHA256 Credential={access_key}/{scope}, ");
        headers += &format!("SignedHeaders={SIGNED_HEADERS}, Signature=");
        Self {
            canonical_tail: format!("\n\n{canonical_headers}\n{SIGNED_HEADERS}\n{PAYLOAD}"),
            started_signature: keyed(&key).chain_update(format!("AWS4-HMAC-SHA256\n{moment}\n{scope}\n")),
            headers,
        }
    }

    /// Appends the header lines that sign a request.
    pub fn append_headers(&self, method: &str, path: &str, head: &mut Vec<u8>) {
        let canonical_hash = Sha256::new()
            .chain_update(method)
            .chain_update("\n")
            .chain_update(path)
            .chain_update(&self.canonical_tail)
            .finalize();
        let signature = self.started_signature.clone().chain_update(hex::encode(canonical_hash));
        head.extend(self.headers.as_bytes());
        head.extend(hex::encode(signature.finalize().into_bytes()).as_bytes());
        head.extend(b"\r\n");
    }
}
