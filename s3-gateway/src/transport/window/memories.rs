//! Moving one value of a batch through its pieces of the client's memories. Each piece is a window, and a transfer of
//! its own.
//!
//! Invariants:
//! - Each transfer has finished or failed before its call returns.

use std::ops::Range;

use kantele_batch::{MemoryName, Piece, Pieces};
use kantele_rdma::WindowUpload;
use kantele_runtime::{Buffer, Device};
use kantele_store::{Error as StoreError, Object, Writer};
use kantele_token::receipt::Receipt;
use kantele_token::{Peer, Token, Window};

use super::carrier::Carrier;
use super::decline::Failure;
use super::download::{Part, fill_window};
use super::errors::malformed;
use super::offer::{caller, failure_of};
use super::splice::Splice;
use crate::context::Context;
use crate::protocol::error::{Code, Result, S3Error};
use crate::transport::body::Digests;

/// A batch is declined as this carrier's requests are: with the status 501.
const DECLINES_AS: Carrier = Carrier::Dial;

/// The memories that a batch names. There is at least one.
pub struct Memories(Vec<Token>);

impl Memories {
    /// Returns `None` if there are no names, and so the values travel in the bodies.
    pub fn parse(names: &[MemoryName<'_>]) -> Result<Option<Self>> {
        let mut tokens = Vec::with_capacity(names.len());
        for name in names {
            let carrier = if name.is_dial { Carrier::Dial } else { Carrier::Standard };
            tokens.push(carrier.parse_token(name.token).map_err(malformed)?);
        }
        Ok((!tokens.is_empty()).then_some(Self(tokens)))
    }

    /// The name under which the batch's traffic is counted.
    pub fn transport(&self) -> &'static str {
        self.0[0].peer.transport()
    }

    pub fn are_shared_memory(&self) -> bool {
        matches!(self.0[0].peer, Peer::Shm(_))
    }

    fn token_of(&self, piece: Piece) -> Result<Token> {
        let Some(memory) = self.0.get(usize::from(piece.memory)) else {
            return Code::InvalidRDMAToken.fail("A piece names a memory that the batch does not have");
        };
        if piece.address.checked_add(piece.bytes).is_none() {
            return Code::InvalidRDMAToken.fail("A piece reaches beyond the last address");
        }
        let window = Window {
            address: piece.address,
            bytes: piece.bytes,
            key: memory.window.key,
        };
        Ok(Token { window, ..*memory })
    }

    /// Scatters a range of the object over the pieces, which have room for it.
    pub async fn send<D: Device>(
        &self,
        context: &Context<'_, D>,
        object: &Object,
        range: Range<u64>,
        pieces: Pieces<'_>,
        mut receipt: Option<&mut Receipt>,
    ) -> Result<(), Failure> {
        let mut start = range.start;
        for piece in pieces.iter() {
            let bytes = piece.bytes.min(range.end - start);
            if bytes == 0 {
                continue;
            }
            let part = Part {
                object,
                range: start..start + bytes,
                bytes_before: start - range.start,
            };
            let token = self.token_of(piece)?;
            fill_window(context, DECLINES_AS, token, part, receipt.as_deref_mut()).await?;
            start += bytes;
        }
        Ok(())
    }

    /// Gives a new writer the bytes of the pieces, which are as many as it expects, and adds them to the digests.
    pub async fn receive<D: Device>(
        &self,
        context: &Context<'_, D>,
        pieces: Pieces<'_>,
        writer: &mut Writer<D>,
        digests: &mut Digests,
    ) -> Result<(), Failure> {
        let mut value = Value {
            writer,
            digests,
            splice: Splice::default(),
        };
        for piece in pieces.iter().filter(|piece| piece.bytes > 0) {
            let token = self.token_of(piece)?;
            let begun = context.worker.rdma.begin_upload(token, caller(context)).await;
            let mut upload = begun.map_err(|refusal| failure_of(DECLINES_AS, refusal))?;
            let outcome = value.add_window(&mut upload).await;
            upload.finish().await;
            outcome?;
        }
        // The last bytes may not have fitted behind those that were carried.
        if value.writer.remaining() > 0 {
            let buffer = context.worker.write_buffers.acquire().await.map_err(StoreError::from)?;
            value.add(buffer, 0).await?;
        }
        Ok(())
    }
}

/// A value on its way into the store.
struct Value<'a, D: Device> {
    writer: &'a mut Writer<D>,
    digests: &'a mut Digests,
    splice: Splice,
}

impl<D: Device> Value<'_, D> {
    async fn add_window(&mut self, upload: &mut WindowUpload) -> Result<(), S3Error> {
        while let Some((buffer, filled)) = upload.read().await? {
            self.add(buffer, filled).await?;
        }
        Ok(())
    }

    async fn add(&mut self, mut buffer: Buffer, filled: usize) -> Result<(), StoreError> {
        let writable = self.splice.join(&mut buffer, filled, self.writer.remaining());
        if writable == 0 {
            return Ok(());
        }
        let buffer = self.digests.update(buffer, writable).await;
        self.writer.write(buffer, writable).await
    }
}
