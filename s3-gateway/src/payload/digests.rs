//! The digests that a client says its payload has, and computing them as it passes.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kantele_runtime::yield_now;
use md5::{Digest, Md5};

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

    pub fn update(&mut self, bytes: &[u8]) {
        self.md5.iter_mut().for_each(|md5| md5.update(bytes));
        self.checksum.iter_mut().for_each(|checksum| checksum.update(bytes));
    }

    pub async fn update_in_slices(&mut self, bytes: &[u8]) {
        for (index, slice) in bytes.chunks(SLICE_BYTES).enumerate() {
            if index > 0 && (self.md5.is_some() || self.checksum.is_some()) {
                yield_now().await;
            }
            self.update(slice);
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
        let (md5, checksum) = (self.md5.map(|md5| md5.finalize().into()), self.checksum.map(Hasher::finish));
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
