//! S3's additional checksums.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use crc_fast::CrcAlgorithm;
use sha2::Digest;

use crate::protocol::error::{Code, Result};

/// The numbers are stored.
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

    /// The XML element, the header, and the size.
    fn facts(self) -> (&'static str, &'static str, usize) {
        match self {
            Self::Crc32 => ("ChecksumCRC32", "x-amz-checksum-crc32", 4),
            Self::Crc32c => ("ChecksumCRC32C", "x-amz-checksum-crc32c", 4),
            Self::Crc64Nvme => ("ChecksumCRC64NVME", "x-amz-checksum-crc64nvme", 8),
            Self::Sha1 => ("ChecksumSHA1", "x-amz-checksum-sha1", 20),
            Self::Sha256 => ("ChecksumSHA256", "x-amz-checksum-sha256", 32),
        }
    }

    pub fn element(self) -> &'static str {
        self.facts().0
    }

    pub fn name(self) -> &'static str {
        &self.element()["Checksum".len()..]
    }

    pub fn header(self) -> &'static str {
        self.facts().1
    }

    pub fn bytes(self) -> usize {
        self.facts().2
    }

    pub fn named(name: &str) -> Result<Self> {
        let found = Self::ALL
            .into_iter()
            .find(|algorithm| algorithm.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            Code::InvalidRequest.because(format!(
                "The checksum algorithm {name} is not one of CRC32, CRC32C, CRC64NVME, SHA1 and SHA256"
            ))
        })
    }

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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum {
    pub algorithm: Algorithm,
    pub value: Vec<u8>,
    /// Zero for a checksum of the bytes themselves, and else the number of part checksums that it is a checksum of.
    pub parts: u16,
}

impl Checksum {
    pub fn parse(algorithm: Algorithm, text: &str) -> Result<Self> {
        let value = BASE64_STANDARD
            .decode(text)
            .ok()
            .filter(|value| value.len() == algorithm.bytes());
        let value = value
            .ok_or_else(|| Code::BadDigest.because(format!("The value of {} is not valid", algorithm.header())))?;
        Ok(Self {
            algorithm,
            value,
            parts: 0,
        })
    }

    fn of_crc(algorithm: Algorithm, crc: u64) -> Self {
        Self {
            algorithm,
            value: crc.to_be_bytes()[8 - algorithm.bytes()..].to_vec(),
            parts: 0,
        }
    }

    /// The checksum after `bytes` more, whose own checksum is `value`.
    pub fn followed_by(&self, value: &[u8], bytes: u64) -> Self {
        let crc = self.algorithm.crc().expect("only CRCs are combined");
        let number = |value: &[u8]| value.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
        Self::of_crc(
            self.algorithm,
            crc_fast::checksum_combine(crc, number(&self.value), number(value), bytes),
        )
    }

    pub fn kind(&self) -> &'static str {
        kind_name(self.parts > 0)
    }
}

pub fn kind_name(composite: bool) -> &'static str {
    if composite { "COMPOSITE" } else { "FULL_OBJECT" }
}

impl fmt::Display for Checksum {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&BASE64_STANDARD.encode(&self.value))?;
        if self.parts > 0 {
            write!(formatter, "-{}", self.parts)
        } else {
            Ok(())
        }
    }
}

pub enum Hasher {
    Crc(Algorithm, Box<crc_fast::Digest>),
    Sha1(sha1::Sha1),
    Sha256(sha2::Sha256),
}

impl Hasher {
    pub fn new(algorithm: Algorithm) -> Self {
        match (algorithm, algorithm.crc()) {
            (_, Some(crc)) => Self::Crc(algorithm, Box::new(crc_fast::Digest::new(crc))),
            (Algorithm::Sha1, _) => Self::Sha1(sha1::Sha1::new()),
            _ => Self::Sha256(sha2::Sha256::new()),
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
            Self::Crc(algorithm, digest) => Checksum::of_crc(algorithm, crc_fast::Digest::finalize(&digest)),
            Self::Sha1(digest) => Checksum {
                algorithm: Algorithm::Sha1,
                value: digest.finalize().to_vec(),
                parts: 0,
            },
            Self::Sha256(digest) => Checksum {
                algorithm: Algorithm::Sha256,
                value: digest.finalize().to_vec(),
                parts: 0,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checksum(algorithm: Algorithm, bytes: &[u8]) -> Checksum {
        let mut hasher = Hasher::new(algorithm);
        hasher.update(bytes);
        hasher.finish()
    }

    #[test]
    fn crcs_have_their_published_check_values_and_combine() {
        for (algorithm, expected) in [
            (Algorithm::Crc32, "cbf43926"),
            (Algorithm::Crc32c, "e3069283"),
            (Algorithm::Crc64Nvme, "ae8b14860a799888"),
        ] {
            let parts = [&b"1234"[..], b"", b"56789"].map(|part| (checksum(algorithm, part).value, part.len() as u64));
            let whole = parts.iter().fold(checksum(algorithm, b""), |whole, (value, bytes)| {
                whole.followed_by(value, *bytes)
            });
            assert_eq!(hex::encode(&whole.value), expected);
            assert_eq!(whole, checksum(algorithm, b"123456789"));
        }
    }
}
