//! Copies between pool buffers and a window in shared memory, one buffer at a time.

use kantele_runtime::{Buffer, BufferPool, yield_now};
use kantele_shm_server::ShmWindow;

use super::source::ChunkSource;
use crate::error::Error;
use crate::turns::Turn;

pub struct ShmTransfer {
    window: ShmWindow,
    _turn: Turn,
}

impl ShmTransfer {
    pub fn new(window: ShmWindow, turn: Turn) -> Self {
        Self { window, _turn: turn }
    }

    pub async fn send<S: ChunkSource>(mut self, source: &mut S) -> Result<(), S::Error> {
        // Reads complete only between turns of the reactor, so this holds it for a few chunks at most.
        while let Some((buffer, span)) = source.next().await? {
            self.window.write(&buffer[span]).await.map_err(Error::from)?;
        }
        Ok(())
    }

    pub async fn fetch(&mut self, buffers: &BufferPool) -> Result<Option<(Buffer, usize)>, Error> {
        if self.window.remaining_bytes() == 0 {
            return Ok(None);
        }
        yield_now().await;
        let mut buffer = buffers.acquire().await?;
        let bytes = buffer.len().min(self.window.remaining_bytes());
        self.window.read(&mut buffer[..bytes])?;
        Ok(Some((buffer, bytes)))
    }
}
