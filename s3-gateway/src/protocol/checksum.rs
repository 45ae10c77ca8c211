//! S3's additional checksums, which a client asks for with the `x-amz-checksum-*` headers.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use crc_fast::CrcAlgorithm;
use sha2::Digest;

use crate::protocol::error::{Code, Result};

/// A checksum algorithm. The numbers are part of the store's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Crc32 = 1,
    Crc32c = 2,
    Crc64Nvme = 3,
    Sha1 = 4,
    Sha256 = 5,
}

impl Algorithm {
    pub const ALL: [Self; 5] = [Self::Crc32, Self::Crc32c, Self::Crc64Nvme, Self::Sha1, Self::Sha256];

    /// The XML element that holds a checksum by this algorithm.
    pub fn element(self) -> &'static str {
        match self {
            Self::Crc32 => "ChecksumCRC32",
            Self::Crc32c => "ChecksumCRC32C",
            Self::Crc64Nvme => "ChecksumCRC64NVME",
            Self::Sha1 => "ChecksumSHA1",
            Self::Sha256 => "ChecksumSHA256",
        }
    }

    /// The algorithm's name in S3, such as `CRC32C`.
    pub fn name(self) -> &'static str {
        &self.element()["Checksum".len()..]
    }

    /// The header or trailer that holds a checksum by this algorithm.
    pub fn header(self) -> &'static str {
        match self {
            Self::Crc32 => "x-amz-checksum-crc32",
            Self::Crc32c => "x-amz-checksum-crc32c",
            Self::Crc64Nvme => "x-amz-checksum-crc64nvme",
            Self::Sha1 => "x-amz-checksum-sha1",
            Self::Sha256 => "x-amz-checksum-sha256",
        }
    }

    /// The size of a checksum by this algorithm.
    pub fn bytes(self) -> usize {
        match self {
            Self::Crc32 | Self::Crc32c => 4,
            Self::Crc64Nvme => 8,
            Self::Sha1 => 20,
            Self::Sha256 => 32,
        }
    }

    /// The algorithm that a client names, in upper or lower case.
    pub fn named(name: &str) -> Result<Self> {
        for algorithm in Self::ALL {
            if algorithm.name().eq_ignore_ascii_case(name) {
                return Ok(algorithm);
            }
        }
        Code::InvalidRequest.fail(format!(
            "The checksum algorithm {name} is not one of CRC32, CRC32C, CRC64NVME, SHA1 and SHA256"
        ))
    }

    /// The library's name for the algorithm, if the algorithm is a CRC.
    fn crc(self) -> Option<CrcAlgorithm> {
        match self {
            Self::Crc32 => Some(CrcAlgorithm::Crc32IsoHdlc),
            Self::Crc32c => Some(CrcAlgorithm::Crc32Iscsi),
            Self::Crc64Nvme => Some(CrcAlgorithm::Crc64Nvme),
            Self::Sha1 | Self::Sha256 => None,
        }
    }

    /// Whether the checksum of a whole follows from those of its parts.
    pub fn combines(self) -> bool {
        self.crc().is_some()
    }
}

/// The checksum of an object or of a part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum {
    pub algorithm: Algorithm,
    /// The checksum's bytes. A CRC is big-endian.
    pub value: Vec<u8>,
    /// For a composite checksum, which is the checksum of the parts' checksums, the number of those parts. It is zero
    /// for a checksum of the bytes themselves.
    pub parts: u16,
}

impl Checksum {
    /// A checksum of the bytes themselves.
    fn plain(algorithm: Algorithm, value: Vec<u8>) -> Self {
        Self {
            algorithm,
            value,
            parts: 0,
        }
    }

    fn from_crc(algorithm: Algorithm, crc: u64) -> Self {
        let unused_bytes = size_of::<u64>() - algorithm.bytes();
        Self::plain(algorithm, crc.to_be_bytes()[unused_bytes..].to_vec())
    }

    /// Reads a checksum that a client has sent, in base64.
    pub fn parse(algorithm: Algorithm, text: &str) -> Result<Self> {
        match BASE64_STANDARD.decode(text) {
            Ok(value) if value.len() == algorithm.bytes() => Ok(Self::plain(algorithm, value)),
            _ => Code::BadDigest.fail(format!("The value of {} is not valid", algorithm.header())),
        }
    }

    /// The CRC of this checksum's data followed by `next_bytes` more bytes, whose own CRC is `next_value`.
    pub fn followed_by(&self, next_value: &[u8], next_bytes: u64) -> Self {
        let crc = self.algorithm.crc().expect("only CRCs are combined");
        let combined = crc_fast::checksum_combine(crc, to_crc(&self.value), to_crc(next_value), next_bytes);
        Self::from_crc(self.algorithm, combined)
    }

    /// The checksum's `x-amz-checksum-type`.
    pub fn kind(&self) -> &'static str {
        kind_name(self.parts > 0)
    }
}

/// Reads a checksum's bytes as a big-endian number.
fn to_crc(value: &[u8]) -> u64 {
    value.iter().fold(0, |crc, &byte| crc << 8 | u64::from(byte))
}

/// The value of `x-amz-checksum-type` for a composite checksum, or for one of the bytes themselves.
pub fn kind_name(composite: bool) -> &'static str {
    if composite { "COMPOSITE" } else { "FULL_OBJECT" }
}

/// Writes base64. A composite checksum ends in a hyphen and its number of parts.
impl fmt::Display for Checksum {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&BASE64_STANDARD.encode(&self.value))?;
        if self.parts > 0 {
            write!(formatter, "-{}", self.parts)?;
        }
        Ok(())
    }
}

/// Computes the checksum of bytes as they pass.
pub enum Hasher {
    Crc(Algorithm, Box<crc_fast::Digest>),
    Sha1(sha1::Sha1),
    Sha256(sha2::Sha256),
}

impl Hasher {
    pub fn new(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::Crc32 | Algorithm::Crc32c | Algorithm::Crc64Nvme => {
                let crc = algorithm.crc().expect("these three are CRCs");
                Self::Crc(algorithm, Box::new(crc_fast::Digest::new(crc)))
            }
            Algorithm::Sha1 => Self::Sha1(sha1::Sha1::new()),
            Algorithm::Sha256 => Self::Sha256(sha2::Sha256::new()),
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc(_, digest) => digest.update(bytes),
            Self::Sha1(digest) => digest.update(bytes),
            Self::Sha256(digest) => digest.update(bytes),
        }
    }

    pub fn finish(self) -> Checksum {
        match self {
            Self::Crc(algorithm, digest) => Checksum::from_crc(algorithm, crc_fast::Digest::finalize(&digest)),
            Self::Sha1(digest) => Checksum::plain(Algorithm::Sha1, digest.finalize().to_vec()),
            Self::Sha256(digest) => Checksum::plain(Algorithm::Sha256, digest.finalize().to_vec()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checksum(algorithm: Algorithm, text: &str) -> Checksum {
        let mut hasher = Hasher::new(algorithm);
        hasher.update(text.as_bytes());
        hasher.finish()
    }

    #[test]
    fn crcs_have_their_published_check_values_and_combine() {
        let check_values = [
            (Algorithm::Crc32, "cbf43926"),
            (Algorithm::Crc32c, "e3069283"),
            (Algorithm::Crc64Nvme, "ae8b14860a799888"),
        ];
        for (algorithm, expected) in check_values {
            let mut whole = checksum(algorithm, "");
            for part in ["1234", "", "56789"] {
                whole = whole.followed_by(&checksum(algorithm, part).value, part.len() as u64);
            }
            assert_eq!(hex::encode(&whole.value), expected);
            assert_eq!(whole, checksum(algorithm, "123456789"));
        }
    }
}
