//! Computing a payload's ETag and checksum as it passes, and comparing them with what the client said.
//!
//! Invariants:
//! - Every byte of the payload is added once, in order. Only the last addition may end in mid-chunk.

use kantele_runtime::{Buffer, yield_now};
use twox_hash::XxHash3_128;

use super::chunked::Trailer;
use super::expected::Expected;
use super::md5::Md5;
use crate::config::Etag as EtagKind;
use crate::protocol::checksum::{Checksum, Hasher};
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Etag;

/// Other tasks run after this much has been hashed.
const SLICE_BYTES: usize = 64 << 10;

/// The hash that a payload's ETag is made from.
enum Identity {
    Md5(Md5),
    /// The store's CRCs alone would not do: all data that ends in its own CRC32C has the same one.
    Fast(Box<XxHash3_128>),
}

impl Identity {
    fn finish(self) -> Etag {
        match self {
            Self::Md5(md5) => Etag {
                digest: md5.finish(),
                parts: 0,
            },
            // The `-1` that one part gives tells clients that the digest is not an MD5.
            Self::Fast(hash) => Etag {
                digest: hash.finish_128().to_be_bytes(),
                parts: 1,
            },
        }
    }
}

/// The digests of a payload that has been seen to be what the client said.
pub struct Verified {
    pub etag: Etag,
    /// Present if the request asked for a checksum.
    pub checksum: Option<Checksum>,
}

pub struct Digests {
    expected: Expected,
    identity: Identity,
    checksum: Option<Hasher>,
}

impl Digests {
    /// The ETag will be of the kind that is given, unless an MD5 has to be computed anyway.
    pub fn new(expected: Expected, etag: EtagKind) -> Self {
        let identity = if etag == EtagKind::Md5 || expected.md5.is_some() {
            Identity::Md5(Md5::new())
        } else {
            Identity::Fast(Box::default())
        };
        Self {
            identity,
            checksum: expected.algorithm.map(Hasher::new),
            expected,
        }
    }

    /// Adds a payload that is in memory as a whole.
    pub async fn update_whole(&mut self, payload: &[u8]) {
        for slice in payload.chunks(SLICE_BYTES) {
            match &mut self.identity {
                Identity::Md5(md5) => md5.update(slice),
                Identity::Fast(hash) => hash.write(slice),
            }
            yield_now().await;
        }
        self.update_checksum(payload).await;
    }

    /// Adds the first `bytes` of a buffer, which are whole chunks or the end of the payload. Gives the buffer back.
    pub async fn update(&mut self, buffer: Buffer, bytes: usize) -> Buffer {
        self.update_checksum(&buffer[..bytes]).await;
        match &mut self.identity {
            Identity::Md5(md5) => md5.update_with_others(buffer, bytes).await,
            Identity::Fast(hash) => {
                hash.write(&buffer[..bytes]);
                buffer
            }
        }
    }

    async fn update_checksum(&mut self, bytes: &[u8]) {
        let Some(checksum) = &mut self.checksum else { return };
        for slice in bytes.chunks(SLICE_BYTES) {
            checksum.update(slice);
            if slice.len() == SLICE_BYTES {
                yield_now().await;
            }
        }
    }

    /// Adds the CRCs of the payload's chunks to a fast ETag, so that two payloads must collide in both to share it.
    pub fn strengthen(&mut self, chunk_checksums: &[u32]) {
        if let Identity::Fast(hash) = &mut self.identity {
            for checksum in chunk_checksums {
                hash.write(&checksum.to_le_bytes());
            }
        }
    }

    /// Compares the digests with what the client said in its headers, and in the trailer if there is one.
    pub fn verify(self, trailer: Option<Trailer>) -> Result<Verified> {
        let claimed_md5 = self.expected.md5;
        let claimed_checksum = claimed_checksum(self.expected, trailer)?;
        let etag = self.identity.finish();
        let checksum = self.checksum.map(Hasher::finish);

        if claimed_md5.is_some_and(|md5| md5 != etag.digest) {
            return Code::BadDigest.fail("The Content-MD5 you specified did not match what we received");
        }
        if let Some(computed) = &checksum
            && let Some(claimed) = claimed_checksum
            && Checksum::parse(computed.algorithm, &claimed)? != *computed
        {
            return Code::BadDigest.fail(format!(
                "The {} you specified did not match the calculated checksum",
                computed.algorithm.name()
            ));
        }
        Ok(Verified { etag, checksum })
    }
}

/// The value that the client gave for its checksum, from where it said that the value would be.
fn claimed_checksum(expected: Expected, trailer: Option<Trailer>) -> Result<Option<String>> {
    let announced_name = expected.algorithm.map(|algorithm| algorithm.header());
    match trailer {
        Some(trailer) if expected.in_trailer && announced_name == Some(&trailer.name) => Ok(Some(trailer.value)),
        None if !expected.in_trailer => Ok(expected.value),
        _ => Code::MalformedTrailerError.fail("The body's trailer is not the one that x-amz-trailer announced"),
    }
}
