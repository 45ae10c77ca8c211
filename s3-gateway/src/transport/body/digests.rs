//! The digests that a client says its payload has, and computing them as it passes.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kantele_runtime::{Buffer, yield_now};
use twox_hash::XxHash3_128;

use super::md5::Md5;
use crate::config;
use crate::protocol::checksum::{Algorithm, Checksum, Hasher};
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Etag;
use crate::protocol::request::Request;

const SLICE_BYTES: usize = 64 << 10;
const PREFIX: &str = "x-amz-checksum-";

#[derive(Default)]
pub struct Expected {
    pub md5: Option<[u8; 16]>,
    /// To be computed, whether or not there is a value to compare with.
    pub algorithm: Option<Algorithm>,
    pub value: Option<String>,
    pub in_trailer: bool,
}

impl Expected {
    pub fn of(request: &Request) -> Result<Self> {
        let parse_md5 = |text| {
            BASE64_STANDARD
                .decode(text)
                .ok()
                .and_then(|digest| digest.try_into().ok())
        };
        let md5 = request
            .header("content-md5")
            .map(|text| parse_md5(text).ok_or(Code::InvalidDigest.because("Content-MD5 is not valid")));
        let mut this = Self {
            md5: md5.transpose()?,
            ..Self::default()
        };

        let is_value = |name: &&str| {
            name.strip_prefix(PREFIX)
                .is_some_and(|rest| !["algorithm", "mode", "type"].contains(&rest))
        };
        let trailer = request.header("x-amz-trailer").map(str::to_ascii_lowercase);
        let mut named = request
            .headers
            .keys()
            .map(http::HeaderName::as_str)
            .filter(is_value)
            .chain(trailer.as_deref());
        if let Some(name) = named.next() {
            this.algorithm = Some(Algorithm::named(name.strip_prefix(PREFIX).unwrap_or(name))?);
            (this.value, this.in_trailer) = (request.header(name).map(str::to_owned), trailer.is_some());
        }
        if named.next().is_some() {
            return Code::InvalidRequest.fail("Expecting a single x-amz-checksum- header or trailer");
        }
        for name in ["x-amz-sdk-checksum-algorithm", "x-amz-checksum-algorithm"]
            .into_iter()
            .filter_map(|name| request.header(name))
        {
            this.require(Algorithm::named(name)?)?;
        }
        Ok(this)
    }

    /// Leaves out what an SDK has computed over an empty body: a trailer, or a digest that is that of no bytes.
    pub fn without_those_of_no_bytes(self) -> Self {
        let md5 = self.md5.filter(|md5| *md5 != Md5::new().finish());
        let of_no_bytes = self
            .algorithm
            .map(|algorithm| Hasher::new(algorithm).finish().to_string());
        if self.in_trailer || self.value == of_no_bytes {
            Self { md5, ..Self::default() }
        } else {
            Self { md5, ..self }
        }
    }

    pub fn require(&mut self, algorithm: Algorithm) -> Result<()> {
        match *self.algorithm.get_or_insert(algorithm) {
            own if own == algorithm => Ok(()),
            own => Code::InvalidRequest.fail(format!(
                "Checksum Type mismatch occurred: expected {}, and got {}",
                algorithm.name(),
                own.name()
            )),
        }
    }
}

/// The hash that a payload's ETag is made from.
enum Identity {
    Md5(Md5),
    /// The store's CRCs alone would not do: all data that ends in its own CRC32C has the same one.
    Fast(Box<XxHash3_128>),
}

pub struct Digests {
    expected: Expected,
    identity: Identity,
    checksum: Option<Hasher>,
}

impl Digests {
    pub fn new(expected: Expected, etag: config::Etag) -> Self {
        let identity = if etag == config::Etag::Md5 || expected.md5.is_some() {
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

    async fn update_checksum(&mut self, bytes: &[u8]) {
        let Some(checksum) = &mut self.checksum else { return };
        for slice in bytes.chunks(SLICE_BYTES) {
            checksum.update(slice);
            if slice.len() == SLICE_BYTES {
                yield_now().await;
            }
        }
    }

    /// With all of the payload.
    pub async fn update_whole(&mut self, bytes: &[u8]) {
        for slice in bytes.chunks(SLICE_BYTES) {
            match &mut self.identity {
                Identity::Md5(md5) => md5.update(slice),
                Identity::Fast(hash) => hash.write(slice),
            }
            yield_now().await;
        }
        self.update_checksum(bytes).await;
    }

    /// With the start of a buffer: whole chunks, or the end of the payload.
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

    /// Adds the CRCs of the payload's chunks to a fast ETag, so that two payloads must collide in both to share it.
    pub fn strengthen(&mut self, chunk_checksums: &[u32]) {
        if let Identity::Fast(hash) = &mut self.identity {
            for checksum in chunk_checksums {
                hash.write(&checksum.to_le_bytes());
            }
        }
    }

    /// Compares the digests with what the client said. Returns the ETag, and the checksum if one was asked for.
    pub fn finish(self, trailer: Option<(String, String)>) -> Result<(Etag, Option<Checksum>)> {
        let Expected {
            md5: expected_md5,
            algorithm,
            value,
            in_trailer,
        } = self.expected;
        let value = match trailer {
            Some((name, value)) if in_trailer && algorithm.is_some_and(|algorithm| algorithm.header() == name) => {
                Some(value)
            }
            None if !in_trailer => value,
            _ => {
                return Code::MalformedTrailerError
                    .fail("The body's trailer is not the one that x-amz-trailer announced");
            }
        };
        let etag = match self.identity {
            Identity::Md5(md5) => Etag {
                digest: md5.finish(),
                parts: 0,
            },
            Identity::Fast(hash) => Etag {
                digest: hash.finish_128().to_be_bytes(),
                parts: 1,
            },
        };
        let checksum = self.checksum.map(Hasher::finish);
        if expected_md5.is_some_and(|md5| md5 != etag.digest) {
            return Code::BadDigest.fail("The Content-MD5 you specified did not match what we received");
        }
        if let (Some(checksum), Some(value)) = (&checksum, value)
            && Checksum::parse(checksum.algorithm, &value)? != *checksum
        {
            return Code::BadDigest.fail(format!(
                "The {} you specified did not match the calculated checksum",
                checksum.algorithm.name()
            ));
        }
        Ok((etag, checksum))
    }
}
