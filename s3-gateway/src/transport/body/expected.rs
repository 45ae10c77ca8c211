//! The digests that a client says its payload has.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::HeaderName;

use super::md5::Md5;
use crate::protocol::checksum::{Algorithm, Hasher};
use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;

const CHECKSUM_PREFIX: &str = "x-amz-checksum-";
/// Behind [`CHECKSUM_PREFIX`], these names are settings, and any other is an algorithm.
const CHECKSUM_SETTINGS: [&str; 3] = ["algorithm", "mode", "type"];
/// These headers name an algorithm, and give no value.
const ALGORITHM_HEADERS: [&str; 2] = ["x-amz-sdk-checksum-algorithm", "x-amz-checksum-algorithm"];

#[derive(Default)]
pub struct Expected {
    pub md5: Option<[u8; 16]>,
    /// The algorithm of the checksum that is to be computed, whether or not there is a value to compare it with.
    pub algorithm: Option<Algorithm>,
    /// The checksum's value, in base64, if a header gave it.
    pub value: Option<String>,
    /// Whether the checksum's value is to follow the body.
    pub in_trailer: bool,
}

impl Expected {
    pub fn of(request: &Request) -> Result<Self> {
        let mut expected = Self {
            md5: content_md5(request)?,
            ..Self::default()
        };

        let trailer = request.header("x-amz-trailer").map(str::to_ascii_lowercase);
        let headers = request.headers.keys().map(HeaderName::as_str);
        let mut value_names = headers.filter(|name| holds_checksum(name)).chain(trailer.as_deref());
        if let Some(name) = value_names.next() {
            let algorithm = name.strip_prefix(CHECKSUM_PREFIX).unwrap_or(name);
            expected.algorithm = Some(Algorithm::named(algorithm)?);
            expected.value = request.header(name).map(str::to_owned);
            expected.in_trailer = trailer.is_some();
        }
        if value_names.next().is_some() {
            return Code::InvalidRequest.fail("Expecting a single x-amz-checksum- header or trailer");
        }

        for header in ALGORITHM_HEADERS {
            if let Some(algorithm) = request.header(header) {
                expected.require(Algorithm::named(algorithm)?)?;
            }
        }
        Ok(expected)
    }

    /// Leaves out what an SDK has computed over an empty body: a trailer, or a digest that is that of no bytes.
    pub fn without_those_of_no_bytes(self) -> Self {
        let md5 = self.md5.filter(|md5| *md5 != Md5::new().finish());
        let checksum_of_no_bytes = self
            .algorithm
            .map(|algorithm| Hasher::new(algorithm).finish().to_string());
        if self.in_trailer || self.value == checksum_of_no_bytes {
            Self { md5, ..Self::default() }
        } else {
            Self { md5, ..self }
        }
    }

    /// Has the checksum computed by this algorithm. Fails if another has been named.
    pub fn require(&mut self, algorithm: Algorithm) -> Result<()> {
        let named = *self.algorithm.get_or_insert(algorithm);
        if named != algorithm {
            return Code::InvalidRequest.fail(format!(
                "Checksum Type mismatch occurred: expected {}, and got {}",
                algorithm.name(),
                named.name()
            ));
        }
        Ok(())
    }
}

fn holds_checksum(header: &str) -> bool {
    let rest = header.strip_prefix(CHECKSUM_PREFIX);
    rest.is_some_and(|rest| !CHECKSUM_SETTINGS.contains(&rest))
}

fn content_md5(request: &Request) -> Result<Option<[u8; 16]>> {
    let Some(text) = request.header("content-md5") else {
        return Ok(None);
    };
    match BASE64_STANDARD.decode(text).map(<[u8; 16]>::try_from) {
        Ok(Ok(digest)) => Ok(Some(digest)),
        _ => Code::InvalidDigest.fail("Content-MD5 is not valid"),
    }
}
