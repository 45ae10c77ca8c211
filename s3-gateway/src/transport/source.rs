//! Where the payload of an upload comes from.

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use kantele_runtime::{Device, yield_now};
use kantele_store::Destination;
use kantele_store::limits::CHUNK_BYTES;

use super::body::{Digests, Expected, GatherLimits, RequestBody, Stored, gather, write_stream};
use super::window::{self, Failure, Moved, Offer};
use crate::context::Context;
use crate::http::Response;
use crate::protocol::checksum::Algorithm;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;

/// A body that does not announce its length is gathered in memory, since the store's writer must know the length.
const UNANNOUNCED: GatherLimits = GatherLimits {
    bytes_max: 16 << 20,
    memory_for: |bytes| bytes,
};

/// The way by which an upload's payload is to come, and the digests that the payload must have.
pub struct Source {
    /// The client's window. Without one, the payload is the HTTP body.
    offer: Option<Offer>,
    expected: Expected,
}

/// How the client is told that its payload has been taken. It is used once the upload has been committed.
pub struct Acknowledgement(Option<Moved>);

impl Source {
    /// Reads from a request's head how its payload is to come. `body_bytes` is the length that its body announces.
    pub fn negotiate(request: &Request, body_bytes: Option<u64>) -> Result<Self> {
        let mut expected = Expected::of(request)?;
        let offer = Offer::of(request, body_bytes)?;
        if let Some(offer) = &offer {
            expected = offer.digests_of_window(expected);
        }
        Ok(Self { offer, expected })
    }

    /// Whether the payload is a body of one chunk at most, which costs little to receive in vain.
    pub fn is_short(&self, body: &RequestBody<'_>) -> bool {
        self.offer.is_none() && body.length.is_some_and(|length| length <= CHUNK_BYTES as u64)
    }

    /// Has the payload's checksum computed by this algorithm. Fails if the request names another.
    pub fn require_checksum(&mut self, algorithm: Algorithm) -> Result<()> {
        self.expected.require(algorithm)
    }

    /// Writes the payload to free space of the store, and checks it. Nothing is committed.
    pub async fn receive<D: Device>(
        self,
        context: &Context<'_, D>,
        body: &mut RequestBody<'_>,
        destination: &Destination,
    ) -> Result<(Stored, Acknowledgement), Failure> {
        match self.offer {
            None => {
                let stored = receive_body(context, body, destination, self.expected).await?;
                Ok((stored, Acknowledgement(None)))
            }
            Some(offer) => {
                let (stored, moved) = window::receive(context, &offer, destination, self.expected).await?;
                Ok((stored, Acknowledgement(Some(moved))))
            }
        }
    }
}

impl Acknowledgement {
    pub fn add_to<D: Device>(self, context: &Context<'_, D>, response: Response) -> Response {
        match self.0 {
            Some(moved) => moved.confirm(context, response),
            None => response,
        }
    }
}

async fn receive_body<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    destination: &Destination,
    expected: Expected,
) -> Result<Stored> {
    let headers = &context.request.headers;
    // To HTTP this is an empty body, but it is more likely a mistake, which would wipe out an object.
    if !headers.contains_key(CONTENT_LENGTH) && !headers.contains_key(TRANSFER_ENCODING) {
        return Code::MissingContentLength.fail("You must provide the Content-Length HTTP header");
    }
    let mut digests = Digests::new(expected, context.settings.options.etag);
    let writer = match body.length {
        Some(length) => {
            let writer = context.writer_for(destination, length).await?;
            write_stream(context, writer, &mut digests, async || body.next().await).await?
        }
        None => write_unannounced(context, body, destination, &mut digests).await?,
    };
    Stored::finish(writer, digests, body.trailer.take()).await
}

/// Gathers a body to learn its length, and then writes it.
async fn write_unannounced<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    destination: &Destination,
    digests: &mut Digests,
) -> Result<kantele_store::Writer<D>> {
    let Some(gathered) = gather(context, body, &UNANNOUNCED).await? else {
        let bytes_max = UNANNOUNCED.bytes_max;
        return Code::MissingContentLength.fail(format!(
            "A body of more than {bytes_max} bytes must announce its length"
        ));
    };
    let mut unwritten = gathered.bytes.clone();
    // Only now is it known whether the upload has a body.
    let has_body = !unwritten.is_empty();
    window::refuse_foreign_token(context.request, has_body)?;

    let writer = context.writer_for(destination, unwritten.len() as u64).await?;
    let next_slice = async || {
        yield_now().await;
        if unwritten.is_empty() {
            return Ok(None);
        }
        Ok(Some(unwritten.split_to(unwritten.len().min(CHUNK_BYTES))))
    };
    write_stream(context, writer, digests, next_slice).await
}
