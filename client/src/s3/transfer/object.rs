//! One call about one object.

use std::sync::OnceLock;

use http::Method;
use serde::de::IgnoredAny;

use super::report::Report;
use super::staging::StagingPool;
use crate::s3::error::Error;
use crate::s3::http::{S3Request, check_bucket};
use crate::s3::transport::ServerLink;

/// The object that a call is about, and what the call's requests need from their client.
pub struct ObjectCall<'a> {
    pub link: &'a ServerLink,
    pub(super) staging: &'a StagingPool,
    bucket: &'a str,
    key: &'a str,
    /// The ETag that the object must have for a read or a delete. Empty for any.
    version: &'a str,
    /// Where a download that may be repeated notes the version that it has begun to write.
    pub(super) begun_version: Option<&'a OnceLock<String>>,
    pub(super) sends_checksums: bool,
    /// Is told the size of each part that has been moved, and the size of the whole transfer.
    pub(super) progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<'a> ObjectCall<'a> {
    pub fn new(link: &'a ServerLink, staging: &'a StagingPool, bucket: &'a str, key: &'a str) -> Result<Self, Error> {
        // Without a key, a request would be one to the bucket.
        if bucket.is_empty() || key.is_empty() {
            return Err(Error::Config("an object needs a bucket and a key".into()));
        }
        Ok(Self {
            link,
            staging,
            bucket: check_bucket(bucket)?,
            key,
            version: "",
            begun_version: None,
            sends_checksums: link.config.sends_checksums,
            progress: &|_, _| {},
        })
    }

    pub fn with_progress(self, progress: &'a (dyn Fn(u64, u64) + Sync)) -> Self {
        Self { progress, ..self }
    }

    pub fn with_checksums(self, sends_checksums: bool) -> Self {
        Self {
            sends_checksums,
            ..self
        }
    }

    pub fn of_version(self, version: &'a str) -> Self {
        Self { version, ..self }
    }

    /// Keeps to the version that an earlier try has noted. A shorter one would leave that one's bytes behind its own.
    pub fn keeping_to(self, begun_version: &'a OnceLock<String>) -> Self {
        Self {
            version: begun_version.get().map_or(self.version, String::as_str),
            begun_version: Some(begun_version),
            ..self
        }
    }

    /// A GET, a HEAD or a DELETE of the version that the call wants.
    pub(super) fn versioned_request(&self, method: Method) -> S3Request {
        let version = Some(self.version).filter(|version| !version.is_empty());
        self.request(method).optional_header("if-match", version)
    }

    pub(super) fn request(&self, method: Method) -> S3Request {
        S3Request::new(method, self.bucket, self.key)
    }

    /// Asks for the object's size and ETag.
    pub fn head(&self) -> Result<Report, Error> {
        let response = self.link.http.call(&self.versioned_request(Method::HEAD))?;
        let Some(object_bytes) = response.content_length() else {
            return Err(Error::Protocol("an object has no length"));
        };
        Ok(Report {
            object_bytes,
            etag: response.header("etag").unwrap_or_default().into(),
            ..Report::default()
        })
    }

    /// Has the server make the object a copy of another.
    pub fn copy_from(&self, bucket: &str, key: &str) -> Result<(), Error> {
        let request = self
            .request(Method::PUT)
            .header("x-amz-copy-source", S3Request::path_of(bucket, key));
        self.link.http.call(&request)?.document::<IgnoredAny>()?;
        Ok(())
    }

    pub fn delete(&self) -> Result<(), Error> {
        self.link.http.call(&self.versioned_request(Method::DELETE))?;
        Ok(())
    }
}
