//! The ACLs of buckets and objects. There is only one: the bucket's owner has full control.

use kantele_runtime::Device;
use serde::Deserialize;

use crate::context::{Context, Errand};
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::bounded_list::BoundedList;
use crate::operations::rules::unsupported;
use crate::protocol::error::Result;
use crate::protocol::xml::Xml;
use crate::transport::body::{Document, RequestBody, xml_response};

const FULL_CONTROL: &str = "FULL_CONTROL";
const GRANTEE_TAG: &str = r#"Grantee xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:type="CanonicalUser""#;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Policy {
    access_control_list: AclEntries,
}

#[derive(Deserialize)]
struct AclEntries {
    #[serde(default, rename = "Grant")]
    entries: BoundedList<AclEntry, 1>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AclEntry {
    grantee: Grantee,
    permission: String,
}

#[derive(Deserialize)]
struct Grantee {
    #[serde(rename = "ID")]
    id: Option<String>,
}

impl Policy {
    fn is_private_to(&self, owner: &str) -> bool {
        match &self.access_control_list.entries.0[..] {
            [only] => only.grantee.id.as_deref() == Some(owner) && only.permission == FULL_CONTROL,
            _ => false,
        }
    }
}

/// Fails if the request is about an object that does not exist.
fn require_subject<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<()> {
    if !context.request.key.is_empty() {
        bucket.current_object(context)?;
    }
    Ok(())
}

pub fn get<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    require_subject(context, bucket)?;
    Ok(private_to(bucket.owner()))
}

/// The answer to GetBucketAcl and GetObjectAcl.
pub fn private_to(owner: &str) -> Response {
    let mut document = Xml::new("AccessControlPolicy");
    document
        .person("Owner", owner)
        .open("AccessControlList")
        .open("Grant")
        .person(GRANTEE_TAG, owner)
        .field("Permission", FULL_CONTROL)
        .close("Grant")
        .close("AccessControlList");
    xml_response(&mut document)
}

pub async fn put<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    bucket: &AuthorisedBucket,
) -> Result<Response> {
    require_subject(context, bucket)?;
    accept_private(context, body, bucket.owner()).await
}

/// Accepts the ACL that everything already has, and refuses any other.
pub async fn accept_private(errand: &Errand<'_>, body: &mut RequestBody<'_>, owner: &str) -> Result<Response> {
    let document = Document::receive(errand, body).await?;
    // Without a document the ACL is in a header, which routing has checked.
    if !document.is_empty() {
        let policy: Policy = document.parse().await?;
        if !policy.is_private_to(owner) {
            return unsupported::feature("An ACL other than private");
        }
    }
    Ok(Response::ok())
}
