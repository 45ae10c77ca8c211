//! S3's additional checksums, which a client asks for with the `x-amz-checksum-*` headers.

use std::fmt;
use std::hash::Hasher as _;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use crc_fast::CrcAlgorithm;
use sha2::Digest;
use twox_hash::{XxHash3_64, XxHash3_128, XxHash64};

use crate::protocol::error::{Code, Result};

/// A checksum algorithm. The numbers are part of the store's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Crc32 = 1,
    Crc32c = 2,
    Crc64Nvme = 3,
    Sha1 = 4,
    Sha256 = 5,
    Sha512 = 6,
    Md5 = 7,
    XxHash64 = 8,
    XxHash3 = 9,
    XxHash128 = 10,
}

impl Algorithm {
    pub const ALL: [Self; 10] = [
        Self::Crc32,
        Self::Crc32c,
        Self::Crc64Nvme,
        Self::Sha1,
        Self::Sha256,
        Self::Sha512,
        Self::Md5,
        Self::XxHash64,
        Self::XxHash3,
        Self::XxHash128,
    ];

    /// The XML element that holds a checksum by this algorithm.
    pub fn element(self) -> &'static str {
        match self {
            Self::Crc32 => "ChecksumCRC32",
            Self::Crc32c => "ChecksumCRC32C",
            Self::Crc64Nvme => "ChecksumCRC64NVME",
            Self::Sha1 => "ChecksumSHA1",
            Self::Sha256 => "ChecksumSHA256",
            Self::Sha512 => "ChecksumSHA512",
            Self::Md5 => "ChecksumMD5",
            Self::XxHash64 => "ChecksumXXHASH64",
            Self::XxHash3 => "ChecksumXXHASH3",
            Self::XxHash128 => "ChecksumXXHASH128",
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
            Self::Sha512 => "x-amz-checksum-sha512",
            Self::Md5 => "x-amz-checksum-md5",
            Self::XxHash64 => "x-amz-checksum-xxhash64",
            Self::XxHash3 => "x-amz-checksum-xxhash3",
            Self::XxHash128 => "x-amz-checksum-xxhash128",
        }
    }

    /// The size of a checksum by this algorithm.
    pub fn bytes(self) -> usize {
        match self {
            Self::Crc32 | Self::Crc32c => 4,
            Self::Crc64Nvme | Self::XxHash64 | Self::XxHash3 => 8,
            Self::Md5 | Self::XxHash128 => 16,
            Self::Sha1 => 20,
            Self::Sha256 => 32,
            Self::Sha512 => 64,
        }
    }

    /// The algorithm that a client names, in upper or lower case.
    pub fn named(name: &str) -> Result<Self> {
        for algorithm in Self::ALL {
            if algorithm.name().eq_ignore_ascii_case(name) {
                return Ok(algorithm);
            }
        }
        let known = Self::ALL.map(Self::name).join(", ");
        Code::InvalidRequest.fail(format!("The checksum algorithm {name} is not one of {known}"))
    }

    /// The library's name for the algorithm, if the algorithm is a CRC.
    fn crc(self) -> Option<CrcAlgorithm> {
        match self {
            Self::Crc32 => Some(CrcAlgorithm::Crc32IsoHdlc),
            Self::Crc32c => Some(CrcAlgorithm::Crc32Iscsi),
            Self::Crc64Nvme => Some(CrcAlgorithm::Crc64Nvme),
            _ => None,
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
    /// The checksum's bytes. A CRC or an XXHash is big-endian.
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
    Sha512(Box<sha2::Sha512>),
    Md5(md5::Md5),
    XxHash64(XxHash64),
    XxHash3(Box<XxHash3_64>),
    XxHash128(Box<XxHash3_128>),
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
            Algorithm::Sha512 => Self::Sha512(Box::default()),
            Algorithm::Md5 => Self::Md5(md5::Md5::new()),
            Algorithm::XxHash64 => Self::XxHash64(XxHash64::with_seed(0)),
            Algorithm::XxHash3 => Self::XxHash3(Box::default()),
            Algorithm::XxHash128 => Self::XxHash128(Box::default()),
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc(_, digest) => digest.update(bytes),
            Self::Sha1(digest) => digest.update(bytes),
            Self::Sha256(digest) => digest.update(bytes),
            Self::Sha512(digest) => digest.update(bytes),
            Self::Md5(digest) => digest.update(bytes),
            Self::XxHash64(hash) => hash.write(bytes),
            Self::XxHash3(hash) => hash.write(bytes),
            Self::XxHash128(hash) => hash.write(bytes),
        }
    }

    pub fn finish(self) -> Checksum {
        match self {
            Self::Crc(algorithm, digest) => Checksum::from_crc(algorithm, crc_fast::Digest::finalize(&digest)),
            Self::Sha1(digest) => Checksum::plain(Algorithm::Sha1, digest.finalize().to_vec()),
            Self::Sha256(digest) => Checksum::plain(Algorithm::Sha256, digest.finalize().to_vec()),
            Self::Sha512(digest) => Checksum::plain(Algorithm::Sha512, digest.finalize().to_vec()),
            Self::Md5(digest) => Checksum::plain(Algorithm::Md5, digest.finalize().to_vec()),
            Self::XxHash64(hash) => Checksum::plain(Algorithm::XxHash64, hash.finish().to_be_bytes().to_vec()),
            Self::XxHash3(hash) => Checksum::plain(Algorithm::XxHash3, hash.finish().to_be_bytes().to_vec()),
            Self::XxHash128(hash) => Checksum::plain(Algorithm::XxHash128, hash.finish_128().to_be_bytes().to_vec()),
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
    fn the_hashes_of_no_bytes_have_their_published_values() {
        let starts = [
            (Algorithm::Sha512, "cf83e1357eefb8bdf1542850d66d8007"),
            (Algorithm::Md5, "d41d8cd98f00b204e9800998ecf8427e"),
            (Algorithm::XxHash64, "ef46db3751d8e999"),
            (Algorithm::XxHash3, "2d06800538d394c2"),
            (Algorithm::XxHash128, "99aa06d3014798d86001c324468d497f"),
        ];
        for (algorithm, start) in starts {
            let value = checksum(algorithm, "").value;
            assert_eq!(value.len(), algorithm.bytes());
            assert!(hex::encode(value).starts_with(start), "{algorithm:?}");
        }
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
