//! How a request's signature covers its body.
//!
//! Invariants:
//! - A [`ChunkVerifier`] holds the signature of the chunk before the next one, or the request's own before the first
//!   chunk. Each signature covers that one, so chunks cannot be dropped, repeated or reordered.

use super::claim::{Claim, UNSIGNED_PAYLOAD};
use super::signing_key::{SigningKey, wrong_signature};
use crate::protocol::error::{Code, Result};

/// The SHA-256 of no bytes. A chunk is signed as if it had headers, and this stands for them.
const EMPTY_SHA256: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

pub(super) const UNSIGNED_TRAILER: &str = "STREAMING-UNSIGNED-PAYLOAD-TRAILER";

/// How a body is framed and checked, as `x-amz-content-sha256` says.
pub enum PayloadMode {
    /// The signature says nothing about the body.
    Unsigned,
    /// The body must have this SHA-256.
    Sha256([u8; 32]),
    /// The body is in the `aws-chunked` encoding.
    Chunked {
        /// `None` if the chunks are not signed.
        verifier: Option<Box<ChunkVerifier>>,
        has_trailer: bool,
    },
}

impl PayloadMode {
    /// The mode that a claim names. `key` is the key that has signed the claim.
    pub(super) fn of(claim: &Claim, key: SigningKey, scope: &str) -> Result<Self> {
        let signed_chunks = |has_trailer| {
            let verifier = ChunkVerifier {
                key,
                date: claim.date.to_string(),
                scope: scope.into(),
                previous_signature: claim.signature.into(),
            };
            Self::Chunked {
                verifier: Some(Box::new(verifier)),
                has_trailer,
            }
        };
        match claim.payload {
            "STREAMING-AWS4-HMAC-SHA256-PAYLOAD" => Ok(signed_chunks(false)),
            "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER" => Ok(signed_chunks(true)),
            name => Self::without_signed_chunks(name),
        }
    }

    /// The mode with this name, of those that need no key.
    pub(super) fn without_signed_chunks(name: &str) -> Result<Self> {
        match name {
            UNSIGNED_PAYLOAD => Ok(Self::Unsigned),
            UNSIGNED_TRAILER => Ok(Self::Chunked {
                verifier: None,
                has_trailer: true,
            }),
            digest => match hex::FromHex::from_hex(digest) {
                Ok(sha256) => Ok(Self::Sha256(sha256)),
                Err(_) => {
                    Code::InvalidArgument.fail("x-amz-content-sha256 is neither a SHA-256 nor a known payload mode")
                }
            },
        }
    }
}

/// Checks the signatures of an `aws-chunked` body, in order.
pub struct ChunkVerifier {
    key: SigningKey,
    date: String,
    scope: String,
    previous_signature: String,
}

impl ChunkVerifier {
    /// A verifier for the body of a request whose signature is `request_signature`.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn new(secret: &str, date: &str, scope: &str, request_signature: &str) -> Box<Self> {
        Box::new(Self {
            key: SigningKey::derive(secret, scope),
            date: date.into(),
            scope: scope.into(),
            previous_signature: request_signature.into(),
        })
    }

    /// Checks the signature of the next chunk, whose data has this SHA-256.
    pub fn chunk(&mut self, sha256: &[u8], signature: &str) -> Result<()> {
        let hashes = [EMPTY_SHA256, &hex::encode(sha256)];
        self.verify("AWS4-HMAC-SHA256-PAYLOAD", &hashes, signature)
    }

    /// Checks the signature of the trailer, whose lines have this SHA-256.
    pub fn trailer(&mut self, sha256: &[u8], signature: &str) -> Result<()> {
        self.verify("AWS4-HMAC-SHA256-TRAILER", &[&hex::encode(sha256)], signature)
    }

    fn verify(&mut self, kind: &str, hashes: &[&str], signature: &str) -> Result<()> {
        let preamble = [kind, &self.date, &self.scope, &self.previous_signature];
        let lines = [&preamble, hashes].concat();
        let is_signed = self.key.has_signed(&lines, signature);
        signature.clone_into(&mut self.previous_signature);
        if is_signed { Ok(()) } else { Err(wrong_signature()) }
    }
}
