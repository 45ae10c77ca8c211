//! Taking an upload's payload out of a client's window.
//!
//! Invariants:
//! - The transfer has finished or failed before this returns, so the client's memory is left alone after the answer.

use kantele_rdma::WindowUpload;
use kantele_runtime::Device;
use kantele_store::{Destination, Writer};

use super::decline::Failure;
use super::moved::{Direction, Moved};
use super::offer::{Offer, caller, failure_of};
use crate::config::Etag;
use crate::context::Context;
use crate::transport::body::{Digests, Expected, Stored};

/// Writes the whole window to free space of the store, and checks it.
///
/// The signed payload hash, if there is one, is that of the empty body, and says nothing about this data.
pub async fn receive<D: Device>(
    context: &Context<'_, D>,
    offer: &Offer,
    destination: &Destination,
    expected: Expected,
) -> Result<(Stored, Moved), Failure> {
    let token = offer.token()?;
    let bytes = token.window.bytes;
    let begun = context.worker.rdma.begin_upload(token, caller(context)).await;
    let mut upload = begun.map_err(|refusal| failure_of(offer.carrier(), refusal))?;

    let mut digests = Digests::new(expected, Etag::Fast);
    let writer = match write_window(context, &mut upload, destination, bytes, &mut digests).await {
        Ok(writer) => writer,
        // A transfer that has failed has let go of the window already.
        Err(Interruption::Transfer(error)) => return Err(Failure::Error(error.into())),
        Err(Interruption::Store(error)) => {
            upload.finish().await;
            return Err(error.into());
        }
    };
    upload.finish().await;
    let stored = Stored::finish(writer, digests, None).await?;
    Ok((stored, offer.moved(token, Direction::Upload, bytes)))
}

/// Which end of an upload has failed.
#[derive(Debug, thiserror::Error)]
enum Interruption {
    #[error(transparent)]
    Transfer(#[from] kantele_rdma::Error),
    #[error(transparent)]
    Store(#[from] kantele_store::Error),
}

/// Moves the window to the store. The NIC fills the very buffers that the device then writes from.
async fn write_window<D: Device>(
    context: &Context<'_, D>,
    upload: &mut WindowUpload,
    destination: &Destination,
    bytes: u64,
    digests: &mut Digests,
) -> Result<Writer<D>, Interruption> {
    let mut writer = context.writer_for(destination, bytes).await?;
    while let Some((buffer, filled)) = upload.read().await? {
        let buffer = digests.update(buffer, filled).await;
        writer.write(buffer, filled).await?;
    }
    Ok(writer)
}
