//! A request's head, and the bucket, key and parameters that it names.

use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str};

use crate::protocol::error::{Code, Result};

/// The request line and all headers.
const HEAD_BYTES_MAX: usize = 24 << 10;

/// The header in which NIXL's ObjectScale engine sends cuObject's token. Although it is no `x-amz-*` header, the
/// signature must cover it.
pub const STATUS_ONLY_HEADER: &str = "x-rdma-info";

const SIGNATURE_PARAMETERS: [&str; 6] = [
    "X-Amz-Algorithm",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-SignedHeaders",
    "X-Amz-Signature",
];

/// What SigV4 escapes: all but the unreserved characters.
pub const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
pub const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');

pub fn decode(text: &str) -> Result<String> {
    if !text.contains('%') {
        return Ok(text.into());
    }
    Ok(percent_decode_str(text)
        .decode_utf8()
        .map_err(|_| Code::InvalidURI.because("The URI is not UTF-8"))?
        .into_owned())
}

pub fn parse_query(query: &str) -> Result<Vec<(String, String)>> {
    let pairs = query
        .split('&')
        .filter(|pair| !pair.is_empty())
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let field = |text: &str| {
        if text.contains('+') {
            decode(&text.replace('+', " "))
        } else {
            decode(text)
        }
    };
    pairs.map(|(name, value)| Ok((field(name)?, field(value)?))).collect()
}

pub struct Request {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    /// Decoded, as are the parameters.
    pub path: String,
    pub query: Vec<(String, String)>,
    /// Empty for a request to the service.
    pub bucket: String,
    /// Empty for a request to a bucket.
    pub key: String,
}

impl Request {
    pub fn parse(
        http::request::Parts {
            method, uri, headers, ..
        }: http::request::Parts,
        domain: &str,
    ) -> Result<Self> {
        let header_bytes: usize = headers
            .iter()
            .map(|(name, value)| name.as_str().len() + value.len())
            .sum();
        if header_bytes + uri.path_and_query().map_or(0, |target| target.as_str().len()) > HEAD_BYTES_MAX {
            return Code::RequestHeaderSectionTooLarge
                .fail(format!("The URI and the headers may have {HEAD_BYTES_MAX} bytes"));
        }
        let (path, query) = (decode(uri.path())?, parse_query(uri.query().unwrap_or_default())?);
        let rest = path
            .strip_prefix('/')
            .ok_or(Code::InvalidURI.because("The path must start with a slash"))?;
        let host = headers
            .get("host")
            .and_then(|host| host.to_str().ok())
            .unwrap_or_default();
        let (bucket, key) = match hosted_bucket(host, domain) {
            Some(bucket) => (bucket, rest.to_owned()),
            None => rest
                .split_once('/')
                .map_or((rest.into(), String::new()), |(bucket, key)| {
                    (bucket.into(), key.into())
                }),
        };
        if bucket.is_empty() && !key.is_empty() {
            return Code::InvalidBucketName.fail("The bucket's name is empty");
        }
        check_key(&key)?;
        Ok(Self {
            method,
            uri,
            headers,
            path,
            query,
            bucket,
            key,
        })
    }

    /// A presigned URL may carry `x-amz-*` headers as parameters. Call this once the signature has been checked.
    pub fn adopt_parameters_as_headers(&mut self) -> Result<()> {
        for (name, value) in self
            .query
            .iter()
            .filter(|(name, _)| is_amz(name) && !SIGNATURE_PARAMETERS.contains(&name.as_str()))
        {
            let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) else {
                return Code::InvalidArgument.fail(format!("The parameter {name} is not a valid header"));
            };
            self.headers.entry(name).or_insert(value);
        }
        Ok(())
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query
            .iter()
            .find(|(own, _)| own == name)
            .map(|(_, value)| value.as_str())
    }

    pub fn has(&self, parameter: &str) -> bool {
        self.parameter(parameter).is_some()
    }

    pub fn number(&self, parameter: &str) -> Result<Option<u64>> {
        self.parameter(parameter)
            .map(|text| number(parameter, text))
            .transpose()
    }

    /// A value that is not UTF-8 reads as a replacement character, which means nothing and so is refused.
    pub fn header(&self, name: &str) -> Option<&str> {
        // Most names are absent, and comparing lengths is much cheaper than parsing and hashing one.
        let found = self.headers.iter().find(|(own, _)| own.as_str() == name);
        found.map(|(_, value)| str::from_utf8(value.as_bytes()).unwrap_or("\u{fffd}"))
    }

    pub fn header_number(&self, name: &str) -> Result<Option<u64>> {
        self.header(name).map(|text| number(name, text)).transpose()
    }

    /// Clients differ in the case of such values.
    pub fn header_is(&self, name: &str, value: &str) -> bool {
        self.header(name).is_some_and(|own| own.eq_ignore_ascii_case(value))
    }
}

/// SDKs differ in the case of the headers that they move into a URL.
pub fn is_amz(name: &str) -> bool {
    name.get(..6).is_some_and(|start| start.eq_ignore_ascii_case("x-amz-"))
}

fn number(name: &str, text: &str) -> Result<u64> {
    crate::protocol::range::decimal(text)
        .ok_or_else(|| Code::InvalidArgument.because(format!("{name} must be a whole number that is not negative")))
}

pub fn check_key(key: &str) -> Result<()> {
    let limit = kantele_store::limits::KEY_BYTES_MAX;
    if key.len() <= limit {
        Ok(())
    } else {
        Code::KeyTooLongError.fail(format!("A key may have {limit} bytes"))
    }
}

fn hosted_bucket(host: &str, domain: &str) -> Option<String> {
    if domain.is_empty() {
        return None;
    }
    let host = host.split(':').next()?.to_ascii_lowercase();
    Some(host.strip_suffix(domain)?.strip_suffix('.')?.to_owned()).filter(|bucket| !bucket.is_empty())
}

pub fn is_bucket_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let allowed = label
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
        allowed && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    (3..=63).contains(&name.len()) && name.split('.').all(is_label) && name.parse::<std::net::Ipv4Addr>().is_err()
}
