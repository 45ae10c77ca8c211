//! Refusing the features that Kantele lacks. A request for one is never silently ignored.

use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;

/// The subresources of S3 whose features Kantele lacks.
const SUBRESOURCES: [&str; 24] = [
    "accelerate",
    "analytics",
    "cors",
    "encryption",
    "intelligent-tiering",
    "inventory",
    "legal-hold",
    "logging",
    "metrics",
    "notification",
    "object-lock",
    "ownershipControls",
    "policy",
    "policyStatus",
    "publicAccessBlock",
    "replication",
    "requestPayment",
    "restore",
    "retention",
    "select",
    "session",
    "torrent",
    "versioning",
    "website",
];

/// How the names of the headers start that ask for such a feature, and what that feature is called.
const HEADERS: [(&str, &str); 6] = [
    ("x-amz-server-side-encryption", "Server-side encryption"),
    ("x-amz-copy-source-server-side-encryption", "Server-side encryption"),
    ("x-amz-object-lock-", "Object lock"),
    ("x-amz-grant-", "An ACL other than private"),
    ("x-amz-write-offset-bytes", "Appending to an object"),
    ("x-amz-mfa", "Deleting with MFA"),
];

/// A bucket's owner owns all of its objects, so these three ACLs mean the same.
const PRIVATE_ACLS: [&str; 3] = ["private", "bucket-owner-full-control", "bucket-owner-read"];

/// The error for a request that needs this feature.
pub fn feature<T>(name: &str) -> Result<T> {
    Code::NotImplemented.fail(format!("{name} is not supported"))
}

/// The error for a request about this subresource.
pub fn subresource<T>(name: &str) -> Result<T> {
    feature(&format!("The subresource {name}"))
}

pub fn is_subresource(name: &str) -> bool {
    SUBRESOURCES.contains(&name)
}

/// Refuses any version but `null`, which is the one that the objects of an unversioned bucket have.
pub fn check_version(version: Option<&str>) -> Result<()> {
    match version {
        None | Some("null") => Ok(()),
        Some(_) => Code::InvalidArgument.fail("Invalid version id specified"),
    }
}

/// Refuses a request whose headers or version ask for a feature that Kantele lacks.
pub fn refuse_features(request: &Request) -> Result<()> {
    for (prefix, name) in HEADERS {
        if request.headers.keys().any(|header| header.as_str().starts_with(prefix)) {
            return feature(name);
        }
    }
    if !is_unset_or_one_of(request, "x-amz-bucket-object-lock-enabled", &["false"]) {
        return feature("Object lock");
    }
    if !is_unset_or_one_of(request, "x-amz-acl", &PRIVATE_ACLS) {
        return feature("An ACL other than private");
    }
    if !is_unset_or_one_of(request, "x-amz-storage-class", &["STANDARD"]) {
        return Code::InvalidStorageClass.fail("The only storage class is STANDARD");
    }
    check_version(request.parameter("versionId"))
}

fn is_unset_or_one_of(request: &Request, header: &str, allowed: &[&str]) -> bool {
    match request.header(header) {
        // s3fs sends an empty header for a setting that it was not given.
        None | Some("") => true,
        Some(value) => allowed.iter().any(|allowed| value.eq_ignore_ascii_case(allowed)),
    }
}
