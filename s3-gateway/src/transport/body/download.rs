//! Sending stored bytes in a response's body.
//!
//! Invariants:
//! - A download holds no I/O buffer while its connection has a backlog. So clients that stop reading hold none when
//!   others need them.

use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;

use futures_util::future::{Either, select};
use futures_util::{Stream, stream};
use kantele_runtime::{BufferPool, Device};
use kantele_store::limits::CHUNK_BYTES;
use kantele_store::{Chunk, Error as StoreError, LocalStore, Object, Reader};

use crate::context::Context;
use crate::http::{BodyPiece, Connection, CutShort, ResponseBody};

/// Makes the body that holds a range of the object.
///
/// The start is read at once, so that damage there is an error response. Damage further on can only cut the body short.
pub async fn stream_content<D: Device>(
    context: &Context<'_, D>,
    object: Object,
    range: Range<u64>,
) -> Result<ResponseBody, StoreError> {
    let bytes = range.end - range.start;
    let mut download = BodyDownload::new(&context.local, context.connection, object, range);
    let Some(first) = download.next_chunk().await? else {
        return Ok(ResponseBody::default());
    };
    if first.len() as u64 == bytes {
        return Ok(ResponseBody::whole(piece_of(first)));
    }
    Ok(ResponseBody::streamed(bytes, piece_of(first), download.into_pieces()))
}

pub fn piece_of(chunk: Chunk) -> BodyPiece {
    BodyPiece::Io {
        buffer: chunk.buffer,
        unsent: chunk.range,
    }
}

/// Reads a range of an object at the pace of a connection.
pub struct BodyDownload<D: Device> {
    pub reader: Reader<D>,
    pool: BufferPool,
    connection: Rc<Connection>,
}

impl<D: Device> BodyDownload<D> {
    pub fn new(local: &LocalStore<D>, connection: &Rc<Connection>, object: Object, range: Range<u64>) -> Self {
        Self {
            reader: local.object_reader(object, range),
            pool: local.pool().clone(),
            connection: connection.clone(),
        }
    }

    /// The rest of the range, for a response whose head has been decided.
    pub fn into_pieces(self) -> impl Stream<Item = Result<BodyPiece, CutShort>> {
        stream::try_unfold(self, async |mut download| match download.next_chunk().await {
            Ok(Some(chunk)) => Ok(Some((piece_of(chunk), download))),
            Ok(None) => Ok(None),
            Err(error) => {
                log::error!("a download was cut short: {error}");
                Err(CutShort)
            }
        })
    }

    pub async fn next_chunk(&mut self) -> Result<Option<Chunk>, StoreError> {
        loop {
            // Reading one chunk at a time keeps a backlog small.
            let is_memory_short = self.pool.is_short() || self.connection.budget().is_tight();
            let read_bytes_max = if is_memory_short { CHUNK_BYTES } else { usize::MAX };
            self.reader.limit_reads(read_bytes_max);

            let backlog = self.connection.backlog_begins();
            if let Either::Right((chunk, _)) = select(backlog, pin!(self.reader.next())).await {
                return chunk;
            }
            self.reader.release_buffers();
            self.connection.backlog_ends().await;
        }
    }
}
