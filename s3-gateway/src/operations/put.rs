//! PutObject and UploadPart.

use bytes::Bytes;
use kantele_runtime::Device;
use kantele_store::limits::CHUNK_BYTES;
use kantele_store::{Description, Upload};

use super::{conditions, description, multipart};
use crate::config::{Access, Etag};
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::time;
use crate::transport::body::{self as payload, Digests, Expected, Stored};
use crate::transport::window::{self as rdma, Declined, Offer};

/// A body that does not announce its length is gathered in memory, since space is taken before data is written.
const UNANNOUNCED_BYTES_MAX: usize = 16 << 20;

async fn receive_body<D: Device>(context: &mut Context<'_, D>, expected: Expected) -> Result<Stored> {
    // To HTTP this is an empty body, but it is more likely a mistake, which would wipe out an object.
    if !["content-length", "transfer-encoding"]
        .iter()
        .any(|name| context.request.headers.contains_key(*name))
    {
        return Code::MissingContentLength.fail("You must provide the Content-Length HTTP header");
    }
    let mut digests = Digests::new(expected, context.settings.options.etag);
    let (local, body) = (&context.local, &mut context.body);
    let mut writer;
    if let Some(length) = body.length {
        writer = local.writer(length).await?;
        payload::from_stream(&mut writer, local.pool(), &mut digests, async || body.next().await).await?;
    } else {
        let too_long = || {
            Code::MissingContentLength.because(format!(
                "A body of more than {UNANNOUNCED_BYTES_MAX} bytes must announce its length"
            ))
        };
        let collected = body
            .collect(UNANNOUNCED_BYTES_MAX, context.budget)
            .await?
            .ok_or_else(too_long)?;
        let mut bytes = Bytes::from_owner(collected);
        // Only now is it known whether the upload has a body.
        rdma::refuse_foreign_token(context.request, !bytes.is_empty())?;
        writer = local.writer(bytes.len() as u64).await?;
        let next = async || {
            kantele_runtime::yield_now().await;
            Ok(Some(bytes.split_to(bytes.len().min(CHUNK_BYTES))).filter(|slice| !slice.is_empty()))
        };
        payload::from_stream(&mut writer, local.pool(), &mut digests, next).await?;
    }
    Stored::finish(writer, digests, body.trailer.take()).await
}

/// The signed payload hash, if there is one, is that of the empty body, and says nothing about this data.
async fn receive_by_rdma<D: Device>(
    context: &Context<'_, D>,
    expected: Expected,
    offer: &Offer,
) -> Result<Result<Stored, Declined>> {
    let length = match offer.window_bytes() {
        Ok(length) => length,
        Err(declined) => return Ok(Err(declined)),
    };
    let transfer = match offer.begin(context).await? {
        Ok(transfer) => transfer,
        Err(declined) => return Ok(Err(declined)),
    };
    let (mut writer, mut digests) = match context.local.writer(length).await {
        Ok(writer) => (writer, Digests::new(expected, Etag::Fast)),
        Err(error) => {
            transfer.finish().await;
            return Err(error.into());
        }
    };
    payload::from_rdma(&mut writer, &mut digests, transfer).await?;
    Stored::finish(writer, digests, None).await.map(Ok)
}

/// The request's token, if it has one, and the digests that it gives for its payload.
fn announcement<D: Device>(context: &Context<'_, D>) -> Result<(Option<Offer>, Expected)> {
    let expected = Expected::of(context.request)?;
    let Some(offer) = Offer::of(context.request, context.body.length)? else {
        return Ok((None, expected));
    };
    let expected = offer.digests_of_window(expected);
    Ok((Some(offer), expected))
}

/// Receives the payload by whichever way the request asks for, commits it, and answers.
async fn upload<D: Device>(
    context: &mut Context<'_, D>,
    offer: Option<Offer>,
    expected: Expected,
    commit: impl AsyncFnOnce(&Context<'_, D>, Stored) -> Result<()>,
) -> Result<Response> {
    let stored = match &offer {
        None => receive_body(context, expected).await?,
        Some(offer) => match receive_by_rdma(context, expected, offer).await? {
            Ok(stored) => stored,
            Err(declined) => return declined.refuse_upload(),
        },
    };
    let (response, bytes) = (
        description::with_checksum(Response::ok().with("etag", stored.etag), stored.checksum.as_ref()),
        stored.content.bytes(),
    );
    commit(context, stored).await?;
    Ok(match offer {
        Some(offer) => offer.confirm(response, bytes),
        None => response,
    })
}

pub async fn object<D: Device>(context: &mut Context<'_, D>) -> Result<Response> {
    let (request, bucket) = (context.request, context.bucket(Access::Write)?);
    let metadata = description::from_request(request)?;
    let condition = conditions::for_write(request);
    let (offer, expected) = announcement(context)?;
    if condition.is_some() {
        conditions::check_early(&condition, context.store().snapshot().object(&bucket, &request.key))?;
    }
    let kind = expected.algorithm.map(|_| crate::protocol::checksum::kind_name(false));
    let commit = async |context: &Context<'_, D>,
                        Stored {
                            content,
                            etag,
                            checksum,
                        }| {
        let description = Description {
            time_ms: time::now_ms(),
            attributes: &Metadata {
                etag: Some(etag),
                checksum,
                ..metadata
            }
            .encode(),
        };
        Ok(context
            .store()
            .put_object(&bucket, &request.key, description, content, condition)
            .await?)
    };
    Ok(upload(context, offer, expected, commit)
        .await?
        .with_optional("x-amz-checksum-type", kind))
}

/// The upload, the part's number, and its digests with the algorithm that the upload was created with.
pub fn prepare_part<D: Device>(context: &Context<'_, D>, mut expected: Expected) -> Result<(Upload, u16, Expected)> {
    let number =
        multipart::part_number(context.request)?.ok_or(Code::InvalidArgument.because("partNumber is missing"))?;
    let (upload, metadata) = multipart::find(context, Access::Write)?;
    metadata
        .checksum_plan
        .map_or(Ok(()), |(algorithm, _)| expected.require(algorithm))?;
    Ok((upload, number, expected))
}

pub async fn commit_part<D: Device>(
    context: &Context<'_, D>,
    upload: &Upload,
    number: u16,
    Stored {
        content,
        etag,
        checksum,
    }: Stored,
) -> Result<()> {
    let attributes = &Metadata {
        etag: Some(etag),
        checksum,
        ..Metadata::default()
    }
    .encode();
    Ok(context
        .store()
        .put_part(
            upload,
            number,
            Description {
                time_ms: time::now_ms(),
                attributes,
            },
            content,
        )
        .await?)
}

pub async fn part<D: Device>(context: &mut Context<'_, D>) -> Result<Response> {
    let (offer, expected) = announcement(context)?;
    let (multipart, number, expected) = prepare_part(context, expected)?;
    let commit = async |context: &Context<'_, D>, stored| commit_part(context, &multipart, number, stored).await;
    upload(context, offer, expected, commit).await
}
