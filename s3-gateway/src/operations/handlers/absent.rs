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
    let reads_bucket_setting = request.method == Method::GET && request.key.is_empty();
    if !reads_bucket_setting {
        return unsupported::subresource(name);
    }
    let code = match name {
        "versioning" => return Ok(xml_response(&mut Xml::new("VersioningConfiguration"))),
        "policy" => Code::NoSuchBucketPolicy,
        "cors" => Code::NoSuchCORSConfiguration,
        "object-lock" => Code::ObjectLockConfigurationNotFoundError,
        "encryption" => Code::ServerSideEncryptionConfigurationNotFoundError,
        _ => return unsupported::subresource(name),
    };
    code.fail(format!("The bucket has no {name} configuration"))
}
