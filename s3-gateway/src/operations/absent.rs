//! The features that Kantele lacks. Asking for one is refused, never ignored; asking about one says that it is off.

use kantele_runtime::Device;
use serde::Deserialize;

use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;
use crate::protocol::xml::{self, Xml};

const SUBRESOURCES: [&str; 26] = [
    "accelerate",
    "analytics",
    "cors",
    "encryption",
    "intelligent-tiering",
    "inventory",
    "legal-hold",
    "lifecycle",
    "logging",
    "metrics",
    "notification",
    "object-lock",
    "ownershipControls",
    "policy",
    "policyStatus",
    "publicAccessBlock",
    "renameObject",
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

/// By how their names start.
const HEADERS: [(&str, &str); 7] = [
    ("x-amz-server-side-encryption", "Server-side encryption"),
    ("x-amz-copy-source-server-side-encryption", "Server-side encryption"),
    ("x-amz-object-lock-", "Object lock"),
    ("x-amz-grant-", "An ACL other than private"),
    ("x-amz-write-offset-bytes", "Appending to an object"),
    ("x-amz-rename-source", "Renaming an object"),
    ("x-amz-mfa", "Deleting with MFA"),
];

fn lacking<T>(feature: &str) -> Result<T> {
    Code::NotImplemented.fail(format!("{feature} is not supported"))
}

pub fn is_subresource(name: &str) -> bool {
    SUBRESOURCES.contains(&name)
}

/// An unversioned bucket's objects have the version `null`.
pub fn check_version(version: Option<&str>) -> Result<()> {
    if version.is_none_or(|version| version == "null") {
        Ok(())
    } else {
        Code::InvalidArgument.fail("Invalid version id specified")
    }
}

pub fn refuse_unsupported(request: &Request) -> Result<()> {
    let is_sent = |prefix: &str| request.headers.keys().any(|name| name.as_str().starts_with(prefix));
    let is_other_than = |name, allowed: &[&str]| {
        // s3fs sends an empty header for a setting that it was not given.
        request.header(name).is_some_and(|value| !value.is_empty())
            && !allowed.iter().any(|value| request.header_is(name, value))
    };
    if let Some((_, feature)) = HEADERS.into_iter().find(|(prefix, _)| is_sent(prefix)) {
        lacking(feature)
    } else if is_other_than("x-amz-bucket-object-lock-enabled", &["false"]) {
        lacking("Object lock")
    // A bucket's owner owns all of its objects, so these three mean the same.
    } else if is_other_than(
        "x-amz-acl",
        &["private", "bucket-owner-full-control", "bucket-owner-read"],
    ) {
        lacking("An ACL other than private")
    } else if is_other_than("x-amz-storage-class", &["STANDARD"]) {
        Code::InvalidStorageClass.fail("The only storage class is STANDARD")
    } else {
        check_version(request.parameter("versionId"))
    }
}

pub fn configuration<D: Device>(context: &Context<'_, D>, name: &str) -> Result<Response> {
    let request = context.request;
    if !request.bucket.is_empty() {
        context.bucket(Access::Read)?;
    }
    let is_query = request.method == http::Method::GET && !request.bucket.is_empty() && request.key.is_empty();
    let code = match name {
        "versioning" if is_query => return Ok(Response::xml(&mut Xml::new("VersioningConfiguration"))),
        "policy" if is_query => Code::NoSuchBucketPolicy,
        "lifecycle" if is_query => Code::NoSuchLifecycleConfiguration,
        "cors" if is_query => Code::NoSuchCORSConfiguration,
        "object-lock" if is_query => Code::ObjectLockConfigurationNotFoundError,
        "encryption" if is_query => Code::ServerSideEncryptionConfigurationNotFoundError,
        _ => return lacking(&format!("The subresource {name}")),
    };
    code.fail(format!("The bucket has no {name} configuration"))
}

fn owner<D: Device>(context: &Context<'_, D>, needed: Access) -> Result<String> {
    if !context.request.key.is_empty() {
        context.object(needed)?;
    }
    Ok(context.access_to(&context.bucket(needed)?)?.1)
}

pub fn get_acl<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let (owner, mut document) = (owner(context, Access::Read)?, Xml::new("AccessControlPolicy"));
    let grantee = r#"Grantee xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="CanonicalUser""#;
    document.person("Owner", &owner).element("AccessControlList", |list| {
        list.element("Grant", |grant| {
            grant.person(grantee, &owner).field("Permission", "FULL_CONTROL")
        })
    });
    Ok(Response::xml(&mut document))
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Policy {
    access_control_list: Grants,
}

#[derive(Deserialize)]
struct Grants {
    #[serde(default, rename = "Grant")]
    grants: Vec<Grant>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Grant {
    grantee: Grantee,
    permission: String,
}

#[derive(Deserialize)]
struct Grantee {
    #[serde(rename = "ID")]
    id: Option<String>,
}

/// Accepts the ACL that everything already has.
pub async fn put_acl<D: Device>(context: &mut Context<'_, D>) -> Result<Response> {
    let owner = owner(context, Access::Write)?;
    let document = context.document().await?;
    let is_private = |policy: Policy| match &policy.access_control_list.grants[..] {
        [Grant { grantee, permission }] => grantee.id.as_ref() == Some(&owner) && permission == "FULL_CONTROL",
        _ => false,
    };
    if document.is_empty() || is_private(xml::parse_body(&document).await?) {
        Ok(Response::ok())
    } else {
        lacking("An ACL other than private")
    }
}
