//! The key that SigV4 derives from a user's secret.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::protocol::error::{Code, S3Error};

const SIGNATURE_BYTES: usize = 32;

/// A user's key for one scope, which is a text of the form `DAY/REGION/s3/aws4_request`.
#[derive(Clone)]
pub(super) struct SigningKey(Hmac<Sha256>);

fn hmac_with_key(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

impl SigningKey {
    /// Starts from the secret, and signs each step of the scope to get the key for the next step.
    pub fn derive(secret: &str, scope: &str) -> Self {
        let mut hmac = hmac_with_key(format!("AWS4{secret}").as_bytes());
        for step in scope.split('/') {
            let next_key = hmac.chain_update(step).finalize().into_bytes();
            hmac = hmac_with_key(&next_key);
        }
        Self(hmac)
    }

    /// Whether `signature`, in hex, is this key's signature of the lines. The comparison takes constant time.
    pub fn has_signed(&self, lines: &[&str], signature: &str) -> bool {
        let mut claimed = [0; SIGNATURE_BYTES];
        if hex::decode_to_slice(signature, &mut claimed).is_err() {
            return false;
        }
        let hmac = self.0.clone().chain_update(lines.join("\n"));
        hmac.verify_slice(&claimed).is_ok()
    }
}

/// The answer to a signature that is not the key's.
pub(super) fn wrong_signature() -> S3Error {
    Code::SignatureDoesNotMatch.because("The request signature we calculated does not match the signature you provided")
}
