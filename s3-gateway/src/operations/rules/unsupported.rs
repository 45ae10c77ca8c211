//! Refusing the features that Kantele lacks. A request for one is never silently ignored.

use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;

/// The subresources of S3 whose features Kantele lacks, and what those features are called.
const SUBRESOURCES: [(&str, &str); 26] = [
    ("abac", "Access control by attributes"),
    ("accelerate", "Transfer acceleration"),
    ("analytics", "Storage class analysis"),
    ("annotation", "Annotating an object"),
    ("cors", "CORS"),
    ("encryption", "Server-side encryption"),
    ("intelligent-tiering", "Intelligent tiering"),
    ("inventory", "An inventory"),
    ("legal-hold", "Object lock"),
    ("logging", "Logging to a bucket"),
    ("metrics", "Configuring metrics"),
    ("notification", "Event notification"),
    ("object-lock", "Object lock"),
    ("ownershipControls", "Setting object ownership"),
    ("policy", "A bucket policy"),
    ("policyStatus", "A bucket policy"),
    ("publicAccessBlock", "Configuring public access"),
    ("replication", "Replication"),
    ("requestPayment", "Payment by the requester"),
    ("restore", "Restoring from an archive"),
    ("retention", "Object lock"),
    ("select", "S3 Select"),
    ("session", "A directory bucket"),
    ("torrent", "BitTorrent"),
    ("versioning", "Versioning"),
    ("website", "Website hosting"),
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
    match feature_of(name) {
        Some(feature_name) => feature(&format!("{feature_name} (the subresource {name})")),
        None => feature(&format!("The subresource {name}")),
    }
}

pub fn is_subresource(name: &str) -> bool {
    feature_of(name).is_some()
}

fn feature_of(subresource: &str) -> Option<&'static str> {
    let (_, feature_name) = SUBRESOURCES.into_iter().find(|(name, _)| *name == subresource)?;
    Some(feature_name)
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
    if !is_unset_or_one_of(request, "x-amz-object-ownership", &["BucketOwnerEnforced"]) {
        return feature("An object ownership other than BucketOwnerEnforced");
    }
    if !is_unset_or_one_of(request, "x-amz-bucket-namespace", &["global"]) {
        return feature("A bucket namespace other than global");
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
