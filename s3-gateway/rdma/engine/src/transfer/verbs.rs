//! RDMA READs and WRITEs between pool buffers and a client's window, several buffers at a time.
//!
//! Invariants:
//! - A transfer returns, with success or an error, only once the NIC has stopped working for it.
//! - A transfer waits for a buffer or a drive only while its wire is idle. Nobody else would release the buffers in
//!   flight.
//! - A download whose peer has stalled holds no buffers but those on the wire.

use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use kantele_runtime::{Buffer, BufferPool, sleep, to_usize, yield_now};
use kantele_verbs::Opcode;

use super::pace::{DEPTH_MIN, Pace};
use super::source::ChunkSource;
use super::wire::Wire;
use crate::error::Error;

/// How often a transfer looks for completions while its peer is stalled. Otherwise it looks in every turn.
const STALLED_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Dropping a transfer stops the NIC a moment later, and its buffers are not reused before that.
pub struct VerbsTransfer {
    /// `None` once the transfer has ended. The box keeps transfers by shared memory small, which share an enum with this.
    wire: Option<Box<Wire>>,
}

impl VerbsTransfer {
    pub fn new(wire: Wire) -> Self {
        Self {
            wire: Some(Box::new(wire)),
        }
    }

    fn wire(&mut self) -> &mut Wire {
        self.wire.as_mut().expect("a transfer is not used after a failure")
    }

    /// The rate of the device's link, or 0 if the device has vanished.
    pub fn link_bytes_per_second(&mut self) -> f64 {
        match self.wire().lease().adapter.port.last() {
            Some(port) => port.link_bytes_per_second,
            None => 0.0,
        }
    }

    pub async fn send<S: ChunkSource>(mut self, source: &mut S, pace: Pace) -> Result<(), S::Error> {
        let sender = Sender {
            wire: self.wire(),
            source,
            pace,
            source_outcome: None,
        };
        match sender.run().await {
            Ok(source_outcome) => {
                self.finish().await;
                source_outcome
            }
            Err(error) => {
                // Destroying the queue pair can take long.
                source.release_buffers();
                Err(self.fail(error).await.into())
            }
        }
    }

    /// The window's next buffer, and how many of its bytes are filled.
    pub async fn fetch(&mut self, buffers: &BufferPool) -> Result<Option<(Buffer, usize)>, Error> {
        match fetch(self.wire(), buffers).await {
            Ok(filled) => Ok(filled),
            Err(error) => Err(self.fail(error).await),
        }
    }

    /// Keeps the link for the next request if nothing is in flight on it, and else waits for its destruction.
    pub async fn finish(mut self) {
        match self.wire.take() {
            Some(wire) if wire.is_idle() => wire.give_back(),
            Some(wire) => wire.abandon().await,
            None => {}
        }
    }

    async fn fail(&mut self, error: Error) -> Error {
        let wire = self.wire.take().expect("a transfer fails once");
        if error.is_silence() {
            wire.lease().note_silence();
        }
        wire.abandon().await;
        error
    }
}

impl Drop for VerbsTransfer {
    fn drop(&mut self) {
        if let Some(wire) = self.wire.take() {
            // Nobody is left to wait for the end.
            drop(wire.abandon());
        }
    }
}

/// Lets other tasks run until it is time to look for completions again.
async fn pause(wire: &Wire) {
    if wire.is_stalled() {
        sleep(STALLED_POLL_INTERVAL).await;
    } else {
        yield_now().await;
    }
}

type NextChunk<E> = Result<Option<(Buffer, Range<usize>)>, E>;

/// A download at work.
struct Sender<'a, S: ChunkSource> {
    wire: &'a mut Wire,
    source: &'a mut S,
    pace: Pace,
    /// How the source has ended, once it has.
    source_outcome: Option<Result<(), S::Error>>,
}

impl<S: ChunkSource> Sender<'_, S> {
    /// Fails only if the wire does. Otherwise it returns the source's outcome, when nothing is in flight. So even
    /// after the source's failure, what is on the wire has landed before the client hears of the end.
    async fn run(mut self) -> Result<Result<(), S::Error>, Error> {
        loop {
            if self.wire.is_idle() {
                if let Some(outcome) = self.source_outcome {
                    return Ok(outcome);
                }
                let next = self.wait_for_chunk().await;
                self.post(next)?;
            } else if let Some(next) = self.chunk_if_ready() {
                self.post(next)?;
            }
            self.take_completions()?;
            // A chunk has been checksummed, which is enough for one turn.
            pause(self.wire).await;
        }
    }

    fn set_depth(&mut self) {
        if let Some(reads) = self.pace.claim_reads() {
            self.source.set_depth(reads);
        }
    }

    async fn wait_for_chunk(&mut self) -> NextChunk<S::Error> {
        self.set_depth();
        let first_read_began = self.pace.wants_first_read().then(Instant::now);
        let next = self.source.next().await;
        if let (Some(began), Ok(Some(_))) = (first_read_began, &next) {
            self.pace.note_first_read(began.elapsed());
        }
        next
    }

    /// The source's next chunk, if that is there and the wire has room for it.
    fn chunk_if_ready(&mut self) -> Option<NextChunk<S::Error>> {
        if self.source_outcome.is_some() || self.wire.is_stalled() {
            return None;
        }
        let depth = if self.wire.pool().is_short() {
            DEPTH_MIN
        } else {
            self.pace.writes_max()
        };
        if !self.wire.has_room(depth) {
            return None;
        }
        self.set_depth();
        self.source.next().now_or_never()
    }

    fn post(&mut self, next: NextChunk<S::Error>) -> Result<(), Error> {
        match next {
            Ok(Some((buffer, span))) => self.wire.post(Opcode::Write, buffer, span)?,
            Ok(None) => self.source_outcome = Some(Ok(())),
            Err(error) => self.source_outcome = Some(Err(error)),
        }
        Ok(())
    }

    fn take_completions(&mut self) -> Result<(), Error> {
        let was_stalled = self.wire.is_stalled();
        while self.wire.take_completed()?.is_some() {
            if !was_stalled {
                self.pace.note_prompt_answer();
            }
        }
        if self.wire.is_stalled() && !was_stalled {
            self.pace.note_stall();
            self.source.release_buffers();
        }
        Ok(())
    }
}

/// A buffer of the writers' share to read ahead into, unless the whole pool is short.
///
/// The share need not keep its own last quarter back: the turns on the wire leave more than that to other writers.
fn try_acquire_ahead(pool: &BufferPool, write_buffers: &BufferPool) -> Option<Buffer> {
    if pool.is_short() {
        return None;
    }
    write_buffers.try_acquire()
}

/// Posts as many READs as there is room for, and waits for the oldest.
async fn fetch(wire: &mut Wire, buffers: &BufferPool) -> Result<Option<(Buffer, usize)>, Error> {
    while wire.unposted_bytes() > 0 && wire.has_room(DEPTH_MIN) {
        let buffer = if wire.is_idle() {
            buffers.acquire().await?
        } else if let Some(spare) = try_acquire_ahead(wire.pool(), buffers) {
            spare
        } else {
            break;
        };
        let bytes = to_usize(wire.unposted_bytes()).min(buffer.bytes());
        wire.post(Opcode::Read, buffer, 0..bytes)?;
    }
    while !wire.is_idle() {
        pause(wire).await;
        let Some(completed) = wire.take_completed()? else {
            continue;
        };
        if completed.read_bytes != completed.posted_bytes {
            return Err(Error::Short {
                wanted: completed.posted_bytes,
                got: completed.read_bytes,
            });
        }
        return Ok(Some((completed.buffer, completed.read_bytes)));
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use kantele_runtime::{PAGE_BYTES, Region};

    use super::*;

    #[test]
    fn uploads_read_ahead_until_their_share_is_full_or_the_pool_is_short() {
        let pool = BufferPool::new(Region::heap(256 * PAGE_BYTES).unwrap(), PAGE_BYTES);
        let share = pool.share(160);
        let read_ahead = || std::iter::from_fn(|| try_acquire_ahead(&pool, &share)).collect::<Vec<_>>();
        assert_eq!(read_ahead().len(), 160);

        let _downloads: Vec<_> = (0..100).map(|_| pool.try_acquire().unwrap()).collect();
        assert_eq!(read_ahead().len(), 92);
    }
}
