//! The digests that a client says its payload has, and computing them as it passes.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kantele_runtime::{Buffer, yield_now};

use super::md5::Md5;
use crate::checksum::{Algorithm, Checksum, Hasher};
use crate::error::{Code, Result};
use crate::request::Request;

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
        let parse_md5 = |text| BASE64_STANDARD.decode(text).ok().and_then(|digest| digest.try_into().ok());
        let md5 = request
            .header("content-md5")
            .map(|text| parse_md5(text).ok_or(Code::InvalidDigest.because("Content-MD5 is not valid")));
        let mut this = Self { md5: md5.transpose()?, ..Self::default() };

        let is_value =
            |name: &&str| name.strip_prefix(PREFIX).is_some_and(|rest| !["algorithm", "mode", "type"].contains(&rest));
        let trailer = request.header("x-amz-trailer").map(str::to_ascii_lowercase);
        let mut named = request.headers.keys().map(http::HeaderName::as_str).filter(is_value).chain(trailer.as_deref());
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

pub struct Digests {
    expected: Expected,
    md5: Option<Md5>,
    checksum: Option<Hasher>,
}

impl Digests {
    pub fn new(expected: Expected, wants_md5: bool) -> Self {
        Self {
            md5: (wants_md5 || expected.md5.is_some()).then(Md5::new),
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
            self.md5.iter_mut().for_each(|md5| md5.update(slice));
            yield_now().await;
        }
        self.update_checksum(bytes).await;
    }

    /// With the start of a buffer: whole chunks, or the end of the payload.
    pub async fn update(&mut self, buffer: Buffer, bytes: usize) -> Buffer {
        self.update_checksum(&buffer[..bytes]).await;
        match &mut self.md5 {
            Some(md5) => md5.update_with_others(buffer, bytes).await,
            None => buffer,
        }
    }

    /// Returns the MD5 and the checksum, where they were computed.
    pub fn finish(self, trailer: Option<(String, String)>) -> Result<(Option<[u8; 16]>, Option<Checksum>)> {
        let Expected { md5: expected_md5, algorithm, value, in_trailer } = self.expected;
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
        let (md5, checksum) = (self.md5.map(Md5::finish), self.checksum.map(Hasher::finish));
        if expected_md5.is_some() && expected_md5 != md5 {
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
        Ok((md5, checksum))
    }
}
