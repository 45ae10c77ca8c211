//! From a request's head to its operation. This is the table of what each operation needs.

use kantele_batch::{Kind, names};

use super::browser::NO_FORMS;
use super::handlers::rename;
use super::operation::{ForUser, Needs, OnBucket, OnObject, OnUpload, Operation};
use super::rules::unsupported;
use crate::protocol::auth::Access::{Own, Read, Write};
use crate::protocol::error::{Code, Result};
use crate::protocol::request::{Request, is_amz};
use crate::stats::OTHER_OPERATION;
use crate::transport::window;

/// The parameters that choose an operation which Kantele serves. Of several, the first in this list counts.
const SUBRESOURCES: [&str; 11] = [
    "uploadId",
    "uploads",
    "tagging",
    "attributes",
    "delete",
    "location",
    "versions",
    "acl",
    "lifecycle",
    "renameObject",
    names::KIND,
];
/// The parameters that may be empty. Any other without a value is taken for a subresource that we do not know.
const ARGUMENTS: [&str; 20] = [
    "prefix",
    "delimiter",
    "marker",
    "start-after",
    "continuation-token",
    "key-marker",
    "version-id-marker",
    "upload-id-marker",
    "encoding-type",
    "fetch-owner",
    "list-type",
    "max-buckets",
    "max-keys",
    "max-parts",
    "max-uploads",
    "part-number-marker",
    "partNumber",
    "versionId",
    "x-id",
    "bucket-region",
];

pub fn route(request: &Request) -> Result<Operation<'_>> {
    unsupported::refuse_features(request)?;
    if let Some(name) = foreign_subresource(request) {
        if request.bucket.is_empty() {
            return unsupported::subresource(name);
        }
        return named(OTHER_OPERATION, Needs::Bucket(Read, OnBucket::AbsentFeature(name)));
    }
    let subresource = SUBRESOURCES.into_iter().find(|name| request.has(name));
    // To take such a request for a PUT would empty its destination.
    if subresource != Some("renameObject")
        && request
            .headers
            .keys()
            .any(|name| name.as_str().starts_with(rename::SOURCE))
    {
        return Code::InvalidRequest.fail(format!("{} needs the parameter renameObject", rename::SOURCE));
    }
    if request.bucket.is_empty() {
        route_to_service(request, subresource)
    } else if request.key.is_empty() {
        route_to_bucket(request, subresource)
    } else {
        route_to_object(request, subresource)
    }
}

fn route_to_service(request: &Request, subresource: Option<&str>) -> Result<Operation<'static>> {
    match (request.method.as_str(), subresource) {
        ("GET", None) => named("ListBuckets", Needs::User(ForUser::ListBuckets)),
        _ => method_not_allowed(request),
    }
}

fn route_to_bucket(request: &Request, subresource: Option<&str>) -> Result<Operation<'static>> {
    use Needs::{Bucket, User};
    match (request.method.as_str(), subresource) {
        ("PUT", None) => named("CreateBucket", User(ForUser::CreateBucket)),
        ("HEAD", None) => named("HeadBucket", Bucket(Read, OnBucket::Head)),
        ("DELETE", None) => named("DeleteBucket", Bucket(Own, OnBucket::Delete)),
        ("GET", Some("location")) => named("GetBucketLocation", Bucket(Read, OnBucket::GetLocation)),

        ("GET", None) => named("ListObjects", Bucket(Read, OnBucket::ListObjects)),
        ("GET", Some("versions")) => named("ListObjectVersions", Bucket(Read, OnBucket::ListVersions)),
        ("GET", Some("uploads")) => named("ListMultipartUploads", Bucket(Read, OnBucket::ListUploads)),
        ("POST", Some("delete")) => named("DeleteObjects", Bucket(Write, OnBucket::DeleteObjects)),
        ("POST", Some(names::KIND)) => route_batch(request),

        ("GET", Some("tagging")) => named("GetBucketTagging", Bucket(Read, OnBucket::GetTags)),
        ("PUT", Some("tagging")) => named("PutBucketTagging", Bucket(Own, OnBucket::PutTags)),
        ("DELETE", Some("tagging")) => named("PutBucketTagging", Bucket(Own, OnBucket::DeleteTags)),
        ("GET", Some("lifecycle")) => named("GetBucketLifecycle", Bucket(Read, OnBucket::GetLifecycle)),
        ("PUT", Some("lifecycle")) => named("PutBucketLifecycle", Bucket(Own, OnBucket::PutLifecycle)),
        ("DELETE", Some("lifecycle")) => named("PutBucketLifecycle", Bucket(Own, OnBucket::DeleteLifecycle)),
        ("GET", Some("acl")) => named(OTHER_OPERATION, Bucket(Read, OnBucket::GetAcl)),
        ("PUT", Some("acl")) => named(OTHER_OPERATION, Bucket(Write, OnBucket::PutAcl)),

        ("POST", None) => Code::NotImplemented.fail(NO_FORMS),
        _ => method_not_allowed(request),
    }
}

fn route_batch(request: &Request) -> Result<Operation<'static>> {
    let Some(kind) = request.parameter(names::KIND).and_then(Kind::named) else {
        return Code::InvalidArgument.fail(format!("{} must be lookup, get, put or delete", names::KIND));
    };
    let (name, access) = match kind {
        Kind::Lookup => ("BatchLookup", Read),
        Kind::Get => ("BatchGet", Read),
        Kind::Put => ("BatchPut", Write),
        Kind::Delete => ("BatchDelete", Write),
    };
    named(name, Needs::Bucket(access, OnBucket::Batch(kind)))
}

fn route_to_object(request: &Request, subresource: Option<&str>) -> Result<Operation<'static>> {
    use Needs::{Bucket, Object, Upload, User};
    let is_copy = || request.headers.contains_key("x-amz-copy-source");
    match (request.method.as_str(), subresource) {
        ("GET", None) if window::is_discovery(request) => named(OTHER_OPERATION, User(ForUser::DescribeTransports)),
        ("GET", None) => named("GetObject", Object(Read, OnObject::Get)),
        ("HEAD", None) => named("HeadObject", Object(Read, OnObject::Head)),
        ("GET", Some("attributes")) => named("GetObjectAttributes", Object(Read, OnObject::GetAttributes)),

        ("PUT", None) if request.has("partNumber") => Code::InvalidArgument.fail("partNumber needs an uploadId"),
        ("PUT", None) if is_copy() => named("CopyObject", Needs::CopyToObject),
        ("PUT", None) => named("PutObject", Bucket(Write, OnBucket::PutObject)),
        ("PUT", Some("renameObject")) => named("RenameObject", Bucket(Write, OnBucket::RenameObject)),
        ("DELETE", None) => named("DeleteObject", Bucket(Write, OnBucket::DeleteObject)),

        ("POST", Some("uploads")) => named("CreateMultipartUpload", Bucket(Write, OnBucket::CreateUpload)),
        ("PUT", Some("uploadId")) if is_copy() => named("UploadPartCopy", Needs::CopyToPart),
        ("PUT", Some("uploadId")) => named("UploadPart", Upload(Write, OnUpload::PutPart)),
        ("POST", Some("uploadId")) => named("CompleteMultipartUpload", Bucket(Write, OnBucket::CompleteUpload)),
        ("DELETE", Some("uploadId")) => named("AbortMultipartUpload", Upload(Write, OnUpload::Abort)),
        ("GET", Some("uploadId")) => named("ListParts", Upload(Read, OnUpload::ListParts)),

        ("GET", Some("tagging")) => named("GetObjectTagging", Object(Read, OnObject::GetTags)),
        ("PUT", Some("tagging")) => named("PutObjectTagging", Bucket(Write, OnBucket::PutObjectTags)),
        ("DELETE", Some("tagging")) => named("PutObjectTagging", Bucket(Write, OnBucket::DeleteObjectTags)),
        ("GET", Some("acl")) => named(OTHER_OPERATION, Bucket(Read, OnBucket::GetAcl)),
        ("PUT", Some("acl")) => named(OTHER_OPERATION, Bucket(Write, OnBucket::PutAcl)),

        _ => method_not_allowed(request),
    }
}

fn named<'a>(name: &'static str, needs: Needs<'a>) -> Result<Operation<'a>> {
    Ok(Operation { name, needs })
}

fn method_not_allowed<T>(request: &Request) -> Result<T> {
    Code::MethodNotAllowed.fail(format!("{} is not allowed against this resource", request.method))
}

/// The first parameter that names a subresource which Kantele lacks, or does not know.
fn foreign_subresource(request: &Request) -> Option<&str> {
    for (name, value) in &request.query {
        let name = name.as_str();
        if SUBRESOURCES.contains(&name) {
            continue;
        }
        let is_unknown = value.is_empty() && !is_argument(name);
        if is_unknown || unsupported::is_subresource(name) {
            return Some(name);
        }
    }
    None
}

fn is_argument(name: &str) -> bool {
    ARGUMENTS.contains(&name) || name.starts_with("response-") || is_amz(name)
}
