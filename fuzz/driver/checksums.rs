//! S3's checksums, computed as a client would.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use crc_fast::CrcAlgorithm;
use sha2::Digest;

pub const ALGORITHMS: [&str; 10] = [
    "CRC32",
    "CRC32C",
    "CRC64NVME",
    "SHA1",
    "SHA256",
    "SHA512",
    "MD5",
    "XXHASH64",
    "XXHASH3",
    "XXHASH128",
];

#[derive(Clone)]
pub struct Checksum {
    pub algorithm: &'static str,
    pub base64: String,
}

impl Checksum {
    pub fn of(algorithm: &'static str, data: &[u8]) -> Self {
        let crc = |algorithm| crc_fast::checksum(algorithm, data).to_be_bytes();
        let value = match algorithm {
            "CRC32" => crc(CrcAlgorithm::Crc32IsoHdlc)[4..].to_vec(),
            "CRC32C" => crc(CrcAlgorithm::Crc32Iscsi)[4..].to_vec(),
            "CRC64NVME" => crc(CrcAlgorithm::Crc64Nvme).to_vec(),
            "SHA1" => sha1::Sha1::digest(data).to_vec(),
            "SHA256" => sha2::Sha256::digest(data).to_vec(),
            "SHA512" => sha2::Sha512::digest(data).to_vec(),
            "MD5" => md5::Md5::digest(data).to_vec(),
            "XXHASH64" => twox_hash::XxHash64::oneshot(0, data).to_be_bytes().to_vec(),
            "XXHASH3" => twox_hash::XxHash3_64::oneshot(data).to_be_bytes().to_vec(),
            "XXHASH128" => twox_hash::XxHash3_128::oneshot(data).to_be_bytes().to_vec(),
            other => unreachable!("{other} is not one of the algorithms"),
        };
        Self {
            algorithm,
            base64: BASE64_STANDARD.encode(value),
        }
    }

    /// The name of the header or trailer that carries the checksum.
    pub fn header(&self) -> String {
        format!("x-amz-checksum-{}", self.algorithm.to_ascii_lowercase())
    }
}

/// The value of `Content-MD5`.
pub fn content_md5(data: &[u8]) -> String {
    BASE64_STANDARD.encode(md5::Md5::digest(data))
}

pub fn sha256_hex(data: &[u8]) -> String {
    hex::encode(sha2::Sha256::digest(data))
}
