//! Requests about a feature that Kantele lacks. Asking how one is configured says that it is off.

use http::Method;

use crate::http::Response;
use crate::operations::rules::unsupported;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;
use crate::protocol::xml::Xml;
use crate::transport::body::xml_response;

/// Answers a request about the subresource `name`.
pub fn feature(request: &Request, name: &str) -> Result<Response> {
    if request.method != Method::GET {
        return unsupported::subresource(name);
    }
    if request.key.is_empty() {
        return read_of_bucket(request, name);
    }
    match name {
        "legal-hold" | "retention" => Code::InvalidRequest.fail("Bucket is missing Object Lock Configuration"),
        _ => unsupported::subresource(name),
    }
}

fn read_of_bucket(request: &Request, name: &str) -> Result<Response> {
    let empty = |root| Ok(xml_response(&mut Xml::new(root)));
    let with_field = |root, tag, value| Ok(xml_response(Xml::new(root).field(tag, value)));
    let missing = |code: Code| code.fail(format!("The bucket has no {name} configuration"));
    // A bucket can have many configurations of such a kind. A request without an id lists them.
    let one_or_list = |root| match request.parameter("id") {
        Some(_) => missing(Code::NoSuchConfiguration),
        None => with_field(root, "IsTruncated", "false"),
    };
    match name {
        "accelerate" => empty("AccelerateConfiguration"),
        "logging" => empty("BucketLoggingStatus"),
        "notification" => empty("NotificationConfiguration"),
        "versioning" => empty("VersioningConfiguration"),

        "abac" => with_field("AbacStatus", "Status", "Disabled"),
        "requestPayment" => with_field("RequestPaymentConfiguration", "Payer", "BucketOwner"),

        "analytics" => one_or_list("ListBucketAnalyticsConfigurationResult"),
        "intelligent-tiering" => one_or_list("ListBucketIntelligentTieringConfigurationsOutput"),
        "inventory" => one_or_list("ListInventoryConfigurationsResult"),
        "metrics" => one_or_list("ListMetricsConfigurationsResult"),

        "cors" => missing(Code::NoSuchCORSConfiguration),
        "encryption" => missing(Code::ServerSideEncryptionConfigurationNotFoundError),
        "object-lock" => missing(Code::ObjectLockConfigurationNotFoundError),
        "ownershipControls" => missing(Code::OwnershipControlsNotFoundError),
        "policy" | "policyStatus" => missing(Code::NoSuchBucketPolicy),
        "publicAccessBlock" => missing(Code::NoSuchPublicAccessBlockConfiguration),
        "replication" => missing(Code::ReplicationConfigurationNotFoundError),
        "website" => missing(Code::NoSuchWebsiteConfiguration),
        _ => unsupported::subresource(name),
    }
}
