//! Copying between pool buffers and a window. The client cannot reach the buffers, so what was checked is what is
//! stored, and only verified bytes are delivered.

use std::ops::Range;
use std::pin::pin;
use std::sync::atomic::Ordering;

use async_lock::SemaphoreGuardArc;
use futures_util::{Stream, TryStreamExt};
use kantele_runtime::{Buffer, BufferPool, to_usize, yield_now};

use super::listener::Hold;
use crate::Error;
use crate::token::Window;

pub struct Transfer {
    hold: Hold,
    /// What is left of the window.
    window: Range<usize>,
    pool: BufferPool,
    _turn: SemaphoreGuardArc,
}

impl Transfer {
    pub(crate) fn new(hold: Hold, window: Window, pool: BufferPool, turn: SemaphoreGuardArc) -> Result<Self, Error> {
        let window = to_usize(window.address)..to_usize(window.address + window.bytes);
        if window.end > hold.0.memory.bytes() {
            Err(Error::OutsideGrant)
        } else {
            Ok(Self {
                hold,
                window,
                pool,
                _turn: turn,
            })
        }
    }

    /// The offset of the next `bytes`.
    fn advance(&mut self, bytes: usize) -> Result<usize, Error> {
        assert!(bytes <= self.window.len());
        self.window.start += bytes;
        if self.hold.0.is_revoked.load(Ordering::Relaxed) {
            Err(Error::Revoked)
        } else {
            Ok(self.window.start - bytes)
        }
    }

    pub async fn write<E: From<Error>>(
        mut self,
        chunks: impl Stream<Item = Result<(Buffer, Range<usize>), E>>,
    ) -> Result<(), E> {
        let mut chunks = pin!(chunks);
        // Reads complete only between turns, so this holds the reactor for a few chunks at most.
        while let Some((buffer, span)) = chunks.try_next().await? {
            let offset = self.advance(span.len())?;
            self.hold.0.memory.write(offset, &buffer[span]);
        }
        Ok(())
    }

    pub async fn read(&mut self) -> Result<Option<(Buffer, usize)>, Error> {
        if self.window.is_empty() {
            return Ok(None);
        }
        yield_now().await;
        let mut buffer = self.pool.acquire().await?;
        let bytes = buffer.len().min(self.window.len());
        let offset = self.advance(bytes)?;
        self.hold.0.memory.read(offset, &mut buffer[..bytes]);
        Ok(Some((buffer, bytes)))
    }
}
