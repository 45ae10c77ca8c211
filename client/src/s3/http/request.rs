//! An S3 request before it is signed.

use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::s3::error::Error;

/// The characters that SigV4 wants percent-encoded.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ESCAPED_IN_KEY: &AsciiSet = &ESCAPED.remove(b'/');

/// The head of an S3 request. It is signed anew each time that it is sent.
#[derive(Clone)]
pub struct S3Request {
    pub(super) method: Method,
    /// The path and the query, percent-encoded.
    pub(super) target: String,
    pub(super) headers: Vec<(&'static str, String)>,
}

impl S3Request {
    /// A request about an object, or with an empty key about the bucket itself.
    pub fn new(method: Method, bucket: &str, key: &str) -> Self {
        let bucket = utf8_percent_encode(bucket, ESCAPED);
        let target = if key.is_empty() {
            format!("/{bucket}")
        } else {
            format!("/{bucket}/{}", utf8_percent_encode(key, ESCAPED_IN_KEY))
        };
        Self {
            method,
            target,
            headers: Vec::new(),
        }
    }

    /// The path of an object, as `x-amz-copy-source` wants it.
    pub fn path_of(bucket: &str, key: &str) -> String {
        Self::new(Method::GET, bucket, key).target
    }

    /// Adds a parameter to the query.
    pub fn parameter(mut self, name: &str, value: &str) -> Self {
        let separator = if self.target.contains('?') { '&' } else { '?' };
        let value = utf8_percent_encode(value, ESCAPED);
        self.target += &format!("{separator}{name}={value}");
        self
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    /// Adds a header if there is a value for it.
    pub fn optional_header(self, name: &'static str, value: Option<impl ToString>) -> Self {
        match value {
            Some(value) => self.header(name, value),
            None => self,
        }
    }

    /// Whether the method is one that sends a body, even an empty one.
    pub(super) fn has_body(&self) -> bool {
        self.method == Method::PUT || self.method == Method::POST
    }
}

/// Refuses a name that would make a request one about something else. A server takes a slash for the start of a key, even
/// if it is percent-encoded.
pub fn check_bucket(bucket: &str) -> Result<&str, Error> {
    if bucket.is_empty() || bucket.contains('/') {
        return Err(Error::Config(format!("{bucket:?} is no bucket's name")));
    }
    Ok(bucket)
}
