//! The headers that are stored with an object, and given back with it.

use http::{HeaderName, HeaderValue};

use crate::http::Response;
use crate::protocol::checksum::Checksum;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;

/// A GET can override each with a `response-` parameter.
const CONTENT_HEADERS: [&str; 6] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
];
const USER_PREFIX: &str = "x-amz-meta-";
const REDIRECT: &str = "x-amz-website-redirect-location";
const USER_BYTES_MAX: usize = 2 << 10;
const STORED_BYTES_MAX: usize = 8 << 10;
const DEFAULT_TYPE: &str = "binary/octet-stream";

pub fn headers_to_store(request: &Request) -> Result<Vec<(String, Vec<u8>)>> {
    let mut headers = Vec::new();
    for name in request.headers.keys().map(HeaderName::as_str) {
        if CONTENT_HEADERS.contains(&name) || name.starts_with(USER_PREFIX) || name == REDIRECT {
            let mut value = request
                .headers
                .get_all(name)
                .iter()
                .map(HeaderValue::as_bytes)
                .collect::<Vec<_>>()
                .join(&b',');
            if name == "content-encoding" {
                // That encoding was the request's, not the object's.
                let others = value
                    .split(|&byte| byte == b',')
                    .filter(|coding| !coding.trim_ascii().eq_ignore_ascii_case(b"aws-chunked"));
                value = others.collect::<Vec<_>>().join(&b',').trim_ascii().to_vec();
            }
            if !value.is_empty() || name.starts_with(USER_PREFIX) {
                headers.push((name.to_owned(), value));
            }
        }
    }
    let user_bytes: usize = headers
        .iter()
        .filter_map(|(name, value)| Some(name.strip_prefix(USER_PREFIX)?.len() + value.len()))
        .sum();
    if user_bytes > USER_BYTES_MAX
        || headers
            .iter()
            .map(|(name, value)| name.len() + value.len())
            .sum::<usize>()
            > STORED_BYTES_MAX
    {
        return Code::MetadataTooLarge.fail(format!(
            "User metadata may have {USER_BYTES_MAX} bytes, and all stored headers {STORED_BYTES_MAX}"
        ));
    }
    Ok(headers)
}

/// For a new object.
pub fn from_request(request: &Request) -> Result<Metadata> {
    Ok(Metadata {
        headers: headers_to_store(request)?,
        tags: super::tagging::from_header(request)?,
        ..Metadata::default()
    })
}

pub fn with_stored_headers(response: Response, metadata: &Metadata, request: &Request) -> Result<Response> {
    let mut response = response.with("content-type", DEFAULT_TYPE);
    let stored = metadata.headers.iter().map(|(name, value)| (name.as_str(), &value[..]));
    let overrides = request
        .query
        .iter()
        .filter_map(|(name, value)| Some((name.strip_prefix("response-")?, value.as_bytes())));
    for (name, value) in stored.chain(overrides.filter(|(name, _)| CONTENT_HEADERS.contains(name))) {
        let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::from_bytes(value)) else {
            return Code::InvalidArgument.fail(format!("The value for {name} cannot be sent in a header"));
        };
        response.0.headers_mut().insert(name, value);
    }
    Ok(response.with_optional(
        "x-amz-tagging-count",
        Some(metadata.tags.len()).filter(|&count| count > 0),
    ))
}

pub fn with_checksum(response: Response, checksum: Option<&Checksum>) -> Response {
    checksum.into_iter().fold(response, |response, checksum| {
        response.with(checksum.algorithm.header(), checksum)
    })
}
