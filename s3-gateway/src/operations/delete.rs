//! DeleteObject and DeleteObjects.

use futures_util::{StreamExt, stream};
use kantele_runtime::Device;
use serde::Deserialize;

use super::{absent, conditions};
use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::check_key;
use crate::protocol::xml::{self, Xml};

const KEYS_MAX: usize = 1000;
/// Enough to share flushes, and few enough not to crowd out other clients' commits.
const DELETES_IN_FLIGHT: usize = 64;

pub async fn object<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let (request, bucket) = (context.request, context.bucket(Access::Write)?);
    let (etag, size) = (
        request.header("if-match").map(str::to_owned),
        request.header_number("x-amz-if-match-size")?,
    );
    let condition = conditions::for_delete(etag, size, request.header("x-amz-if-match-last-modified-time"))?;
    context.store().delete_object(&bucket, &request.key, condition).await?;
    Ok(Response::no_content())
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Delete {
    #[serde(default)]
    object: Vec<Entry>,
    #[serde(default)]
    quiet: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    key: String,
    version_id: Option<String>,
    e_tag: Option<String>,
    size: Option<u64>,
    last_modified_time: Option<String>,
}

pub async fn objects<D: Device>(context: &mut Context<'_, D>) -> Result<Response> {
    let bucket = context.bucket(Access::Write)?;
    let Delete { object: entries, quiet } = xml::parse_body(&context.document().await?).await?;
    if !(1..=KEYS_MAX).contains(&entries.len()) {
        return Code::MalformedXML.fail(format!("A request deletes between 1 and {KEYS_MAX} keys"));
    }
    let delete = async |entry: &Entry| -> Result<()> {
        check_key(&entry.key)?;
        absent::check_version(entry.version_id.as_deref())?;
        let condition = conditions::for_delete(entry.e_tag.clone(), entry.size, entry.last_modified_time.as_deref())?;
        Ok(context.store().delete_object(&bucket, &entry.key, condition).await?)
    };
    let outcomes: Vec<_> = stream::iter(&entries)
        .map(delete)
        .buffered(DELETES_IN_FLIGHT)
        .collect()
        .await;

    let mut document = Xml::new("DeleteResult");
    for (entry, outcome) in entries
        .iter()
        .zip(outcomes)
        .filter(|(_, outcome)| !quiet || outcome.is_err())
    {
        document.element(if outcome.is_ok() { "Deleted" } else { "Error" }, |xml| {
            xml.field("Key", &entry.key)
                .optional("VersionId", entry.version_id.as_ref());
            outcome.err().iter().fold(xml, |xml, error| {
                xml.field("Code", format_args!("{:?}", error.code))
                    .field("Message", &error.message)
            })
        });
    }
    Ok(Response::xml(&mut document))
}
