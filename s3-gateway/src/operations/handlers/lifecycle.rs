//! Getting, putting and deleting a bucket's lifecycle configuration.

use kantele_runtime::Device;
use kantele_store::SettingsFields;

use crate::context::{Context, Errand};
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::lifecycle_document::{Configuration, write_rule};
use crate::operations::rules::pacing::pace;
use crate::operations::rules::retry::retry;
use crate::protocol::error::{Code, Result};
use crate::protocol::lifecycle;
use crate::protocol::xml::Xml;
use crate::transport::body::{Document, RequestBody, Rows, long_xml_response};

/// S3 says this of every configuration. It is about transitions, and Terraform waits until it sees it.
const TRANSITION_MINIMUM: (&str, &str) = (
    "x-amz-transition-default-minimum-object-size",
    "all_storage_classes_128K",
);

pub async fn get<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    let settings = context.store().snapshot().settings(bucket);
    answer(context, settings, |settings| settings.fields().rules).await
}

/// Answers with the stored rules that `holder` has.
pub async fn answer<H: 'static>(errand: &Errand<'_>, holder: H, rules_of: fn(&H) -> &[u8]) -> Result<Response> {
    let mut offsets = Vec::new();
    let mut rest = rules_of(&holder);
    while !rest.is_empty() {
        offsets.push(rules_of(&holder).len() - rest.len());
        lifecycle::take_rule(&mut rest)?;
        pace(offsets.len()).await;
    }
    if offsets.is_empty() {
        return Code::NoSuchLifecycleConfiguration.fail("The bucket has no lifecycle configuration");
    }
    let rows = Rows::new(offsets.len(), move |xml, index| {
        write_rule(xml, &lifecycle::take_rule(&mut &rules_of(&holder)[offsets[index]..])?);
        Ok(())
    });
    let document = Xml::new("LifecycleConfiguration");
    let response = long_xml_response(errand.connection, document, rows, |_| {}).await?;
    Ok(response.with(TRANSITION_MINIMUM.0, TRANSITION_MINIMUM.1))
}

pub async fn put<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    bucket: &AuthorisedBucket,
) -> Result<Response> {
    accept(context, body, async |rules| store_rules(context, bucket, rules).await).await
}

/// Reads the rules in a request, and has `keep` store them.
pub async fn accept(
    errand: &Errand<'_>,
    body: &mut RequestBody<'_>,
    keep: impl AsyncFnOnce(&[u8]) -> Result<()>,
) -> Result<Response> {
    let document = Document::receive(errand, body).await?;
    let configuration: Configuration = document.parse().await?;
    keep(&configuration.encode().await?).await?;
    Ok(Response::ok().with(TRANSITION_MINIMUM.0, TRANSITION_MINIMUM.1))
}

pub async fn delete<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Result<Response> {
    store_rules(context, bucket, &[]).await?;
    Ok(Response::no_content())
}

/// Replaces a bucket's rules, and keeps its quota and its class. New rules are meant by the clock as it is.
async fn store_rules<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket, rules: &[u8]) -> Result<()> {
    retry(async || {
        let old = context.store().snapshot().settings(bucket);
        let new = SettingsFields {
            rules,
            doubts_clock: false,
            ..old.fields()
        };
        Ok(context.store().configure_bucket(bucket, &old, new).await?)
    })
    .await
}
