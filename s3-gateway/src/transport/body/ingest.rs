//! Moving a payload into the store, in memory that does not depend on its size.

use std::time::{Duration, Instant};

use bytes::Bytes;
use kantele_rdma::Transfer;
use kantele_runtime::{BufferPool, Device, timeout, to_usize};
use kantele_store::limits::CHUNK_BYTES;
use kantele_store::{Content, Writer};

use super::Digests;
use crate::protocol::checksum::Checksum;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Etag;

/// How long a client may take to fill an I/O buffer. After that, what it has sent is written, and the buffer is free.
const FILL_TIME_MAX: Duration = Duration::from_millis(5);

/// Written and checked, but not committed.
pub struct Stored {
    pub content: Content,
    pub etag: Etag,
    pub checksum: Option<Checksum>,
}

impl Stored {
    pub async fn finish<D: Device>(
        writer: Writer<D>,
        mut digests: Digests,
        trailer: Option<(String, String)>,
    ) -> Result<Self> {
        digests.strengthen(writer.checksums());
        let (etag, checksum) = digests.finish(trailer)?;
        let content = writer.finish().await?;
        Ok(Self {
            content,
            etag,
            checksum,
        })
    }
}

/// `next` yields exactly as many bytes as the writer takes, then `None`, and is safe to drop and call again.
/// While a slow client is waited for, this holds less than one chunk of heap and no I/O buffer.
pub async fn from_stream<D: Device>(
    writer: &mut Writer<D>,
    pool: &BufferPool,
    digests: &mut Digests,
    mut next: impl AsyncFnMut() -> Result<Option<Bytes>>,
) -> Result<()> {
    let wrong_length = || Code::IncompleteBody.because("The body's length is not as announced");
    let (mut parked, mut data) = (Vec::new(), Bytes::new());
    while writer.remaining() > 0 {
        let remaining = to_usize(writer.remaining());
        while parked.len() + data.len() < remaining.min(CHUNK_BYTES) {
            parked.extend_from_slice(&std::mem::take(&mut data));
            data = next().await?.ok_or_else(wrong_length)?;
        }

        let mut buffer = pool.acquire().await.map_err(kantele_store::Error::from)?;
        let (wanted, mut filled, started) = (remaining.min(buffer.len()), parked.len(), Instant::now());
        buffer[..filled].copy_from_slice(&parked);
        loop {
            let taken = data.split_to(data.len().min(wanted - filled));
            buffer[filled..][..taken.len()].copy_from_slice(&taken);
            filled += taken.len();
            drop(taken);
            if filled == wanted || started.elapsed() > FILL_TIME_MAX {
                break;
            }
            // An empty `Bytes` still pins the connection's read buffer, which could otherwise be reused.
            data = Bytes::new();
            let Ok(more) = timeout(FILL_TIME_MAX, next()).await else {
                break;
            };
            data = more?.ok_or_else(wrong_length)?;
        }
        let whole = if filled == remaining {
            filled
        } else {
            filled / CHUNK_BYTES * CHUNK_BYTES
        };
        parked.clear();
        parked.extend_from_slice(&buffer[whole..filled]);
        writer.write(digests.update(buffer, whole).await, whole).await?;
    }
    if data.is_empty() && next().await?.is_none() {
        Ok(())
    } else {
        Err(wrong_length())
    }
}

/// The NIC fills the very buffers that the device then writes from.
pub async fn from_rdma<D: Device>(writer: &mut Writer<D>, digests: &mut Digests, mut transfer: Transfer) -> Result<()> {
    let mut written = Ok(());
    while written.is_ok()
        && let Some((buffer, bytes)) = transfer.read().await?
    {
        written = writer.write(digests.update(buffer, bytes).await, bytes).await;
    }
    // Also when the store has failed, the client's memory is left alone before the answer.
    transfer.finish().await;
    Ok(written?)
}
