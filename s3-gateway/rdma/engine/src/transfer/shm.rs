//! Transfers to and from a window in shared memory. What the drives cannot read straight into it is copied, one buffer at
//! a time.

use kantele_runtime::{Buffer, BufferPool, to_usize, yield_now};
use kantele_shm_server::ShmWindow;

use super::source::ChunkSource;
use crate::error::Error;
use crate::turns::Turn;

pub struct ShmTransfer {
    window: ShmWindow,
    /// The bytes of an upload that have been copied.
    fetched: usize,
    _turn: Turn,
}

impl ShmTransfer {
    pub fn new(window: ShmWindow, turn: Turn) -> Self {
        Self {
            window,
            fetched: 0,
            _turn: turn,
        }
    }

    pub async fn send<S: ChunkSource>(self, source: &mut S) -> Result<(), S::Error> {
        if let Some(lender) = self.window.as_lender() {
            source.read_into(lender);
        }
        // Reads complete only between turns of the reactor, so this holds it for a few chunks at most.
        while let Some((buffer, span)) = source.next().await? {
            let offset = to_usize(source.position()) - span.len();
            self.window.write(offset, &buffer[span]).await.map_err(Error::from)?;
        }
        Ok(self.window.check().map_err(Error::from)?)
    }

    pub async fn fetch(&mut self, buffers: &BufferPool) -> Result<Option<(Buffer, usize)>, Error> {
        let remaining = self.window.bytes() - self.fetched;
        if remaining == 0 {
            return Ok(None);
        }
        yield_now().await;
        let mut buffer = buffers.acquire().await?;
        let bytes = buffer.len().min(remaining);
        self.window.read(self.fetched, &mut buffer[..bytes])?;
        self.fetched += bytes;
        Ok(Some((buffer, bytes)))
    }
}
