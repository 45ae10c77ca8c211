//! DeleteObject and DeleteObjects.

use kantele_runtime::Device;
use kantele_store::{Bucket, Change, Store};
use serde::Deserialize;

use crate::cluster::calls::Deletion;
use crate::context::{Context, Errand};
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::bounded_list::BoundedList;
use crate::operations::rules::change_list::commit_each;
use crate::operations::rules::conditions::{self, DeleteConditions};
use crate::operations::rules::unsupported;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::{KEY_BYTES_MAX, check_key};
use crate::protocol::xml::Xml;
use crate::transport::body::{Document, RequestBody, Rows, long_xml_response};

const KEYS_MAX: usize = 1000;
/// An entry's ETag matches no object if it is longer than this. A real one has a few dozen bytes.
const ETAG_BYTES_MAX: usize = 1024;
/// How much of an entry's key or version the answer repeats. This bounds the size of one row.
const ECHO_BYTES_MAX: usize = 4096;

const _: () = assert!(ECHO_BYTES_MAX >= KEY_BYTES_MAX, "a valid key is repeated whole");

pub async fn object<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    let request = context.request;
    let condition = conditions::for_delete(&DeleteConditions {
        etags: request.header("if-match"),
        bytes: request.header_number("x-amz-if-match-size")?,
        modified: request.header("x-amz-if-match-last-modified-time"),
    })?;
    context.store().delete_object(bucket, &request.key, condition).await?;
    Ok(Response::no_content())
}

/// The document of a DeleteObjects.
#[derive(Deserialize)]
pub struct DeleteList {
    #[serde(default, rename = "Object")]
    entries: BoundedList<Deletion, KEYS_MAX>,
    /// Whether the answer is to name only the keys that could not be deleted.
    #[serde(default, rename = "Quiet")]
    is_quiet: bool,
}

fn change_for(entry: &Deletion, bucket: &Bucket) -> Result<Change> {
    check_key(&entry.key)?;
    unsupported::check_version(entry.version_id.as_deref())?;
    let etags = match entry.e_tag.as_deref() {
        // Parsing a list of any length would hold the reactor. The empty list matches nothing.
        Some(list) if list.len() > ETAG_BYTES_MAX => Some(""),
        list => list,
    };
    let condition = conditions::for_delete(&DeleteConditions {
        etags,
        bytes: entry.size,
        modified: entry.last_modified_time.as_deref(),
    })?;
    Ok(Change::delete_object(bucket, &entry.key, condition))
}

/// Deletes objects from a store, and returns an outcome for each entry.
pub async fn from_store<D: Device>(store: &Store<D>, bucket: &Bucket, entries: &[Deletion]) -> Vec<Result<()>> {
    commit_each(store, entries, |entry| change_for(entry, bucket)).await
}

fn write_outcome(xml: &mut Xml, entry: &Deletion, outcome: &Result<()>) {
    let tag = if outcome.is_ok() { "Deleted" } else { "Error" };
    xml.open(tag)
        .field("Key", echoed(&entry.key))
        .optional("VersionId", entry.version_id.as_deref().map(echoed));
    if let Err(error) = outcome {
        xml.field("Code", format_args!("{:?}", error.code))
            .field("Message", &error.message);
    }
    xml.close(tag);
}

/// The start of a text that the answer repeats. Only a text that has been refused is long enough to be cut.
fn echoed(text: &str) -> &str {
    &text[..text.floor_char_boundary(ECHO_BYTES_MAX)]
}

pub async fn objects<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    bucket: &AuthorisedBucket,
) -> Result<Response> {
    let delete = async |entries: &[Deletion]| Ok(from_store(context.store(), bucket, entries).await);
    answer_list(context, body, delete).await
}

/// Reads a DeleteObjects, and answers with the outcomes that `delete` gives for its entries.
pub async fn answer_list(
    errand: &Errand<'_>,
    body: &mut RequestBody<'_>,
    delete: impl AsyncFnOnce(&[Deletion]) -> Result<Vec<Result<()>>>,
) -> Result<Response> {
    let document = Document::receive(errand, body).await?;
    let list: DeleteList = document.parse().await?;
    let reservation = document.into_reservation();
    let entries = list.entries.0;
    if !(1..=KEYS_MAX).contains(&entries.len()) {
        return Code::MalformedXML.fail(format!("A request deletes between 1 and {KEYS_MAX} keys"));
    }
    let outcomes = delete(&entries).await?;

    let mut reported: Vec<_> = entries.into_iter().zip(outcomes).collect();
    if list.is_quiet {
        reported.retain(|(_, outcome)| outcome.is_err());
    }
    let rows = Rows::new(reported.len(), move |xml, index| {
        let (entry, outcome) = &reported[index];
        write_outcome(xml, entry, outcome);
        Ok(())
    });
    let answer = Xml::new("DeleteResult");
    long_xml_response(errand.connection, answer, rows.holding(reservation), |_| {}).await
}
