//! The key that SigV4 derives from a user's secret, and a worker's cache of such keys.

use std::cell::RefCell;
use std::collections::BTreeMap;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::users::User;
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
        let mut hmac = self.0.clone();
        for (index, line) in lines.iter().enumerate() {
            if index > 0 {
                hmac.update(b"\n");
            }
            hmac.update(line.as_bytes());
        }
        hmac.verify_slice(&claimed).is_ok()
    }
}

/// The key of each user's last request. Deriving a key takes four HMACs, and the scope changes only once a day.
///
/// A cache serves one version of the users, in which an access key has one secret.
#[derive(Default)]
pub struct SigningKeys {
    by_access_key: RefCell<BTreeMap<String, ScopedKey>>,
}

struct ScopedKey {
    scope: String,
    key: SigningKey,
}

impl SigningKeys {
    /// The key with which the user signs for a scope.
    pub(super) fn of(&self, user: &User, scope: &str) -> SigningKey {
        let access_key = &user.config.access_key;
        let mut keys = self.by_access_key.borrow_mut();
        if let Some(last) = keys.get(access_key)
            && last.scope == scope
        {
            return last.key.clone();
        }
        let key = SigningKey::derive(user.secret(), scope);
        let scoped = ScopedKey {
            scope: scope.into(),
            key: key.clone(),
        };
        keys.insert(access_key.clone(), scoped);
        key
    }
}

/// The answer to a signature that is not the key's.
pub(super) fn wrong_signature() -> S3Error {
    Code::SignatureDoesNotMatch.because("The request signature we calculated does not match the signature you provided")
}
