//! RDMA READs and WRITEs between pool buffers and a client's window, several buffers at a time.

use std::ops::Range;
use std::pin::pin;

use futures_util::{FutureExt, Stream, StreamExt};
use kantele_runtime::{Buffer, to_usize, yield_now};

use crate::Error;
use crate::verbs::Direction;
use crate::wire::Wire;

/// A failure is returned only once the NIC has stopped working for the transfer. Dropping it stops the NIC a moment
/// later, and its buffers are not reused before that.
pub struct Transfer {
    /// `None` once the transfer has ended.
    wire: Option<Wire>,
}

impl Transfer {
    pub(crate) fn new(wire: Wire) -> Self {
        Self { wire: Some(wire) }
    }

    pub(crate) fn wire(&mut self) -> &mut Wire {
        self.wire.as_mut().expect("a transfer is not used after a failure")
    }

    async fn fail(&mut self, error: Error) -> Error {
        let wire = self.wire.take().expect("a transfer fails once");
        wire.lease().note_failure(&error);
        wire.abandon().await;
        error
    }

    pub async fn write<E: From<Error>>(
        mut self,
        chunks: impl Stream<Item = Result<(Buffer, Range<usize>), E>>,
    ) -> Result<(), E> {
        match send(self.wire(), chunks).await {
            Ok(source_failure) => {
                self.finish().await;
                source_failure.map_or(Ok(()), Err)
            }
            Err(error) => Err(self.fail(error).await.into()),
        }
    }

    pub async fn read(&mut self) -> Result<Option<(Buffer, usize)>, Error> {
        match fetch(self.wire()).await {
            Ok(filled) => Ok(filled),
            Err(error) => Err(self.fail(error).await),
        }
    }

    pub async fn finish(mut self) {
        match self.wire.take() {
            Some(wire) if wire.is_idle() => wire.give_back(),
            Some(wire) => wire.abandon().await,
            None => {}
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some(wire) = self.wire.take() {
            // Nobody is left to wait for the end.
            drop(wire.abandon());
        }
    }
}

/// Returns when nothing is in flight, with the source's failure if it had one. So even then, what is on the wire has
/// landed before the client hears of the end.
async fn send<E>(
    wire: &mut Wire,
    chunks: impl Stream<Item = Result<(Buffer, Range<usize>), E>>,
) -> Result<Option<E>, Error> {
    let mut chunks = pin!(chunks.fuse());
    let mut source_failure = None;
    loop {
        let has_more = !chunks.is_done() && source_failure.is_none();
        let next = match (has_more, wire.is_idle()) {
            (false, true) => return Ok(source_failure),
            (true, true) => chunks.next().await,
            // Only this task releases the buffers in flight, so it must not sleep while there are any.
            (true, false) if wire.has_room() => chunks.next().now_or_never().flatten(),
            (_, false) => None,
        };
        match next {
            Some(Ok((buffer, span))) => wire.post(Direction::Write, buffer, span)?,
            Some(Err(error)) => source_failure = Some(error),
            None => {}
        }
        while wire.take_completed()?.is_some() {}
        // A chunk has been checksummed, which is enough for one turn.
        yield_now().await;
    }
}

async fn fetch(wire: &mut Wire) -> Result<Option<(Buffer, usize)>, Error> {
    while wire.unposted_bytes() > 0 && wire.has_room() {
        let buffer = if wire.is_idle() {
            Some(wire.pool().acquire().await?)
        } else {
            wire.pool().try_acquire_spare()
        };
        let Some(buffer) = buffer else { break };
        let bytes = to_usize(wire.unposted_bytes()).min(buffer.bytes());
        wire.post(Direction::Read, buffer, 0..bytes)?;
    }
    while !wire.is_idle() {
        yield_now().await;
        if let Some(done) = wire.take_completed()? {
            if done.read_bytes != done.posted_bytes {
                return Err(Error::Short {
                    wanted: done.posted_bytes,
                    got: done.read_bytes,
                });
            }
            return Ok(Some((done.buffer, done.read_bytes)));
        }
    }
    Ok(None)
}
