//! The headers that are stored with an object, and given back with it.

use http::header::CONTENT_TYPE;
use http::{HeaderName, HeaderValue};
use kantele_store::Object;

use super::tags;
use crate::http::Response;
use crate::protocol::checksum::Checksum;
use crate::protocol::encoded_words;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::{self, Metadata};
use crate::protocol::request::Request;

/// The standard headers that are stored. A GET can override each with a `response-` parameter.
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
const DEFAULT_TYPE: HeaderValue = HeaderValue::from_static("binary/octet-stream");

/// The names and values of stored headers.
type StoredHeaders = Vec<(String, Vec<u8>)>;

/// The headers and tags that a request gives a new object.
pub fn from_request(request: &Request) -> Result<Metadata> {
    Ok(Metadata {
        headers: headers_to_store(request)?,
        tags: tags::from_header(request)?,
        ..Metadata::default()
    })
}

pub fn headers_to_store(request: &Request) -> Result<StoredHeaders> {
    let mut headers = Vec::new();
    for name in request.headers.keys().map(HeaderName::as_str) {
        let is_user_metadata = name.starts_with(USER_PREFIX);
        if !is_user_metadata && !CONTENT_HEADERS.contains(&name) && name != REDIRECT {
            continue;
        }
        let mut value = joined_values(request, name);
        if name == "content-encoding" {
            value = without_aws_chunked(&value);
        }
        if is_user_metadata && let Some(decoded) = encoded_words::decode(&value) {
            value = decoded;
        }
        if is_user_metadata || !value.is_empty() {
            headers.push((name.to_owned(), value));
        }
    }
    check_sizes(&headers)?;
    Ok(headers)
}

/// The values of all header lines with this name, with commas between them.
fn joined_values(request: &Request, name: &str) -> Vec<u8> {
    let lines = request.headers.get_all(name);
    let values: Vec<&[u8]> = lines.iter().map(HeaderValue::as_bytes).collect();
    values.join(&b',')
}

/// Takes `aws-chunked` out of a list of encodings. That encoding was the request's, not the object's.
fn without_aws_chunked(list: &[u8]) -> Vec<u8> {
    let others: Vec<&[u8]> = list
        .split(|&byte| byte == b',')
        .filter(|encoding| !encoding.trim_ascii().eq_ignore_ascii_case(b"aws-chunked"))
        .collect();
    others.join(&b',').trim_ascii().to_vec()
}

fn check_sizes(headers: &StoredHeaders) -> Result<()> {
    let mut user_bytes = 0;
    let mut stored_bytes = 0;
    for (name, value) in headers {
        stored_bytes += name.len() + value.len();
        if let Some(user_name) = name.strip_prefix(USER_PREFIX) {
            user_bytes += user_name.len() + value.len();
        }
    }
    if user_bytes > USER_BYTES_MAX || stored_bytes > STORED_BYTES_MAX {
        return Code::MetadataTooLarge.fail(format!(
            "User metadata may have {USER_BYTES_MAX} bytes, and all stored headers {STORED_BYTES_MAX}"
        ));
    }
    Ok(())
}

/// Adds an object's stored headers to a response, as far as the request does not override them.
pub fn with_stored_headers(response: Response, metadata: &Metadata, request: &Request) -> Result<Response> {
    let mut response = response.with_value(CONTENT_TYPE, DEFAULT_TYPE);
    for (name, value) in &metadata.headers {
        if name.starts_with(USER_PREFIX) {
            set_header(&mut response, name, &encoded_words::encode(value))?;
        } else {
            set_header(&mut response, name, value)?;
        }
    }
    for (parameter, value) in &request.query {
        if let Some(name) = parameter.strip_prefix("response-")
            && CONTENT_HEADERS.contains(&name)
        {
            set_header(&mut response, name, value.as_bytes())?;
        }
    }
    if !metadata.tags.is_empty() {
        response = response.with("x-amz-tagging-count", metadata.tags.len());
    }
    Ok(response)
}

fn set_header(response: &mut Response, name: &str, value: &[u8]) -> Result<()> {
    let (Ok(header), Ok(value)) = (HeaderName::try_from(name), HeaderValue::from_bytes(value)) else {
        return Code::InvalidArgument.fail(format!("The value for {name} cannot be sent in a header"));
    };
    response.set_header(header, value);
    Ok(())
}

pub fn with_checksum(response: Response, checksum: Option<&Checksum>) -> Response {
    match checksum {
        Some(checksum) => response.with(checksum.algorithm.header(), checksum),
        None => response,
    }
}

/// The checksums of a multipart object's parts, from the part with the index `first` on. `metadata` is the object's.
pub fn part_checksums<'a>(
    object: &'a Object,
    metadata: &Metadata,
    first: usize,
) -> impl Iterator<Item = Checksum> + use<'a> {
    let algorithm = metadata.checksum.as_ref().map(|checksum| checksum.algorithm);
    let values = metadata::part_checksums(object.attributes()).skip(first);
    values.map_while(move |value| {
        Some(Checksum {
            algorithm: algorithm?,
            value: value.to_vec(),
            parts: 0,
        })
    })
}
