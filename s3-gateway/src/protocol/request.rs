//! A request's head, and the bucket, key and parameters that it names.

use std::net::Ipv4Addr;

use http::header::HOST;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str};

use crate::protocol::checksum::{Algorithm, Hasher};
use crate::protocol::error::{Code, Result};
use crate::protocol::host;
use crate::protocol::range::decimal;

/// The limit on a request's URI and headers together.
pub const HEAD_BYTES_MAX: usize = 24 << 10;
/// A signature that does not match has the parameters sorted several times, before anybody has vouched for them.
const PARAMETERS_MAX: usize = 512;
pub const KEY_BYTES_MAX: usize = 1024;

/// The header in which NIXL's ObjectScale engine sends cuObject's token. Although it is no `x-amz-*` header, the
/// signature must cover it.
pub const STATUS_ONLY_HEADER: &str = "x-rdma-info";

/// The parameters that make up a presigned URL's signature.
const SIGNATURE_PARAMETERS: [&str; 6] = [
    "X-Amz-Algorithm",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-SignedHeaders",
    "X-Amz-Signature",
];

/// How an `Authorization` header of SigV2 starts.
pub const SIGV2_SCHEME: &str = "AWS ";
/// The parameter that marks a URL as presigned with SigV2.
pub const SIGV2_KEY_PARAMETER: &str = "AWSAccessKeyId";
/// The standard headers that SigV2 signs. boto3 repeats them as parameters of a presigned URL.
pub const SIGV2_HEADERS: [&str; 2] = ["content-md5", "content-type"];

/// What SigV4 escapes in a parameter: all but the unreserved characters.
pub const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// What SigV4 escapes in a path.
pub const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');

/// A request without its body. Nobody has vouched for it until its signature has been checked.
pub struct Request {
    pub method: Method,
    /// The URI as it was sent.
    pub uri: Uri,
    /// Only this module adds to them.
    pub headers: HeaderMap,
    header_filter: NameFilter,
    /// The URI's path, without its escapes.
    pub path: String,
    /// The names and values of the URI's parameters, without their escapes, in the order in which they were sent.
    pub query: Vec<(String, String)>,
    /// The bucket's name. It is empty in a request to the service.
    pub bucket: String,
    /// The object's key. It is empty in a request to the service or to a bucket.
    pub key: String,
}

/// Tells at little cost that a name is not among a request's headers. Most names that are asked for are absent.
#[derive(Clone, Copy, Default)]
struct NameFilter(u128);

impl NameFilter {
    #[inline]
    fn bit_of(name: &str) -> u128 {
        let last_byte = name.bytes().next_back().unwrap_or_default();
        1 << ((name.len() * 7 + usize::from(last_byte)) % 128)
    }

    fn with(self, name: &HeaderName) -> Self {
        Self(self.0 | Self::bit_of(name.as_str()))
    }

    #[inline]
    fn may_have(self, name: &str) -> bool {
        self.0 & Self::bit_of(name) != 0
    }
}

impl Request {
    /// Reads an HTTP head as S3. A host under `domain`, or under `localhost` if that is empty, names a bucket.
    pub fn parse(head: Parts, domain: &str) -> Result<Self> {
        check_size(&head)?;
        let path = decode(head.uri.path())?;
        let query = parse_query(head.uri.query().unwrap_or_default())?;
        if query.len() > PARAMETERS_MAX {
            return Code::InvalidURI.fail(format!("The URI may have {PARAMETERS_MAX} parameters"));
        }
        let Some(resource) = path.strip_prefix('/') else {
            return Code::InvalidURI.fail("The path must start with a slash");
        };
        // Whoever reads the host later must find the same bucket in it.
        let Ok(host) = head.headers.get(HOST).map(HeaderValue::to_str).transpose() else {
            return Code::InvalidArgument.fail("The Host header must be ASCII");
        };
        let (bucket, key) = match host.and_then(|host| host::bucket_in(host, domain)) {
            Some(bucket) => (bucket, resource.to_owned()),
            None => {
                let (bucket, key) = resource.split_once('/').unwrap_or((resource, ""));
                (bucket.to_owned(), key.to_owned())
            }
        };
        if bucket.is_empty() && !key.is_empty() {
            return Code::InvalidBucketName.fail("The bucket's name is empty");
        }
        check_key(&key)?;
        Ok(Self {
            method: head.method,
            uri: head.uri,
            header_filter: head.headers.keys().fold(NameFilter::default(), NameFilter::with),
            headers: head.headers,
            path,
            query,
            bucket,
            key,
        })
    }

    /// Adds the headers that a presigned URL carries as parameters. A header that was sent as one stays.
    /// Call this once the signature has been checked.
    pub fn adopt_parameters_as_headers(&mut self) -> Result<()> {
        let is_sigv2 = !self.query.is_empty() && self.uses_sigv2();
        // AWS's JavaScript SDK presigns an upload with the checksum of the body that it has then, which is none.
        let has_idle_checksum = self
            .query
            .iter()
            .any(|(name, value)| is_checksum_of_no_bytes(name, value));
        for (name, value) in &self.query {
            let is_header = is_amz(name) || (SIGV2_HEADERS.contains(&name.as_str()) && is_sigv2);
            if !is_header || SIGNATURE_PARAMETERS.contains(&name.as_str()) {
                continue;
            }
            let names_algorithm = name.eq_ignore_ascii_case("x-amz-sdk-checksum-algorithm");
            if has_idle_checksum && (names_algorithm || is_checksum_of_no_bytes(name, value)) {
                continue;
            }
            let invalid = || Code::InvalidArgument.because(format!("The parameter {name} is not a valid header"));
            let header_name = HeaderName::try_from(name).map_err(|_| invalid())?;
            // SigV2 signs a value without the white space around it.
            let value = if is_sigv2 { value.trim_ascii() } else { value };
            let header_value = HeaderValue::try_from(value).map_err(|_| invalid())?;
            self.header_filter = self.header_filter.with(&header_name);
            self.headers.entry(header_name).or_insert(header_value);
        }
        Ok(())
    }

    pub fn uses_sigv2(&self) -> bool {
        match self.header("authorization") {
            Some(authorization) => authorization.starts_with(SIGV2_SCHEME),
            None => self.has(SIGV2_KEY_PARAMETER) && !self.has("X-Amz-Algorithm"),
        }
    }

    /// The client's entry in a header such as `x-forwarded-host`, to which each proxy of a chain adds one.
    pub fn forwarded(&self, name: &str) -> Option<&str> {
        self.header(name)?.split(',').next().map(str::trim)
    }

    /// The host that the client says it has named. Anyone can say so, and no bucket is chosen by it.
    pub fn claimed_host(&self) -> &str {
        self.forwarded("x-forwarded-host")
            .or(self.header("host"))
            .unwrap_or_default()
    }

    /// The value of the first parameter with this name.
    #[inline]
    pub fn parameter(&self, name: &str) -> Option<&str> {
        let (_, value) = self.query.iter().find(|(sent, _)| sent == name)?;
        Some(value)
    }

    /// Whether the URI has a parameter with this name, with or without a value.
    #[inline]
    pub fn has(&self, parameter: &str) -> bool {
        self.parameter(parameter).is_some()
    }

    /// The value of a parameter that must be a whole number if it is there.
    pub fn number(&self, parameter: &str) -> Result<Option<u64>> {
        optional_number(parameter, self.parameter(parameter))
    }

    /// The value of the first header with this name, which is given in lower case.
    ///
    /// A value that is not UTF-8 reads as a replacement character, which means nothing and so is refused.
    #[inline]
    pub fn header(&self, name: &str) -> Option<&str> {
        if !self.header_filter.may_have(name) {
            return None;
        }
        self.find_header(name)
    }

    fn find_header(&self, name: &str) -> Option<&str> {
        // Comparing lengths is much cheaper than parsing and hashing a name.
        let (_, value) = self.headers.iter().find(|(sent, _)| sent.as_str() == name)?;
        Some(str::from_utf8(value.as_bytes()).unwrap_or("\u{fffd}"))
    }

    /// The value of a header that must be a whole number if it is there.
    pub fn header_number(&self, name: &str) -> Result<Option<u64>> {
        optional_number(name, self.header(name))
    }

    /// Whether a header has this value, in upper or lower case. Clients differ in the case of keywords.
    pub fn header_is(&self, name: &str, value: &str) -> bool {
        self.header(name).is_some_and(|sent| sent.eq_ignore_ascii_case(value))
    }
}

/// Whether a parameter holds a checksum, and its value is that of an empty body.
fn is_checksum_of_no_bytes(name: &str, value: &str) -> bool {
    let mut algorithms = Algorithm::ALL.into_iter();
    let algorithm = algorithms.find(|algorithm| algorithm.header().eq_ignore_ascii_case(name));
    algorithm.is_some_and(|algorithm| Hasher::new(algorithm).finish().to_string() == value)
}

fn check_size(head: &Parts) -> Result<()> {
    let mut bytes = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    for (name, value) in &head.headers {
        bytes += name.as_str().len() + value.len();
    }
    if bytes > HEAD_BYTES_MAX {
        return Code::RequestHeaderSectionTooLarge
            .fail(format!("The URI and the headers may have {HEAD_BYTES_MAX} bytes"));
    }
    Ok(())
}

/// Reads the text of the parameter or header `name` as a number, if the request has that text.
fn optional_number(name: &str, text: Option<&str>) -> Result<Option<u64>> {
    let Some(text) = text else {
        return Ok(None);
    };
    match decimal(text) {
        Some(number) => Ok(Some(number)),
        None => Code::InvalidArgument.fail(format!("{name} must be a whole number that is not negative")),
    }
}

/// Replaces the `%XX` escapes in a piece of a URI.
pub fn decode(text: &str) -> Result<String> {
    if !text.contains('%') {
        return Ok(text.into());
    }
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) => Ok(decoded.into_owned()),
        Err(_) => Code::InvalidURI.fail("The URI is not UTF-8"),
    }
}

/// Decodes a parameter's name or value. There, unlike in a path, a plus stands for a space.
fn decode_in_query(text: &str) -> Result<String> {
    if text.contains('+') {
        decode(&text.replace('+', " "))
    } else {
        decode(text)
    }
}

/// The names and values in a text of the form `NAME=VALUE&NAME`. A name that stands alone has an empty value.
pub fn parse_query(query: &str) -> Result<Vec<(String, String)>> {
    let mut parameters = Vec::new();
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        parameters.push((decode_in_query(name)?, decode_in_query(value)?));
    }
    Ok(parameters)
}

/// Whether a name starts with `x-amz-`, in any case. SDKs differ in the case of the headers that they move into a URL.
pub fn is_amz(name: &str) -> bool {
    const PREFIX: &str = "x-amz-";
    name.get(..PREFIX.len())
        .is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

/// Refuses a key that is too long.
pub fn check_key(key: &str) -> Result<()> {
    if key.len() > KEY_BYTES_MAX {
        return Code::KeyTooLongError.fail(format!("A key may have {KEY_BYTES_MAX} bytes"));
    }
    Ok(())
}

/// Whether a bucket may have this name: a host name in lower case, of 3 to 63 bytes, that is not an IP address.
pub fn is_bucket_name(name: &str) -> bool {
    (3..=63).contains(&name.len()) && name.split('.').all(is_host_label) && name.parse::<Ipv4Addr>().is_err()
}

/// Whether a text may stand between the dots of a host name in lower case.
fn is_host_label(label: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !label.is_empty() && !label.starts_with('-') && !label.ends_with('-') && label.bytes().all(is_allowed)
}
