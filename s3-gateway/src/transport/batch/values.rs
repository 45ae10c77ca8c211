//! Sending the values of a batch in the response's body.
//!
//! The head has gone out before a value is read. So a value that cannot be read is filled up with zeros, and the verdicts
//! behind the last value say which are whole.
//!
//! Invariants:
//! - No I/O buffer is held while the connection has a backlog.
//! - Only the value that is being sent holds buffers while a buffer is waited for.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::vec;

use bytes::Buf;
use futures_util::{FutureExt, Stream, stream};
use kantele_batch::Verdict;
use kantele_runtime::{Device, to_usize, yield_now};
use kantele_store::limits::CHUNK_BYTES;
use kantele_store::{Error as StoreError, LocalStore, Object};

use crate::budget::Charge;
use crate::context::Context;
use crate::http::{BodyPiece, Connection, CutShort, Hurry};
use crate::transport::body::{BodyDownload, piece_of};

/// How many values are read at once, so that small ones do not each wait for the device.
const VALUES_AT_ONCE: usize = 8;

/// A range of an object that is to be sent.
pub struct OutgoingValue {
    pub object: Object,
    pub range: Range<u64>,
}

impl OutgoingValue {
    pub fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }
}

/// A value whose reading has begun.
struct Begun<D: Device> {
    /// The verdict, once the value has failed.
    download: Result<BodyDownload<D>, Verdict>,
    unsent: u64,
}

struct Sender<D: Device> {
    local: LocalStore<D>,
    connection: Rc<Connection>,
    waiting: vec::IntoIter<OutgoingValue>,
    begun: VecDeque<Begun<D>>,
    /// It is empty again once it has been sent.
    verdicts: Vec<u8>,
    _hurry: Hurry,
    _reservation: Charge,
}

pub fn stream_values<D: Device>(
    context: &Context<'_, D>,
    values: Vec<OutgoingValue>,
    reservation: Charge,
) -> impl Stream<Item = Result<BodyPiece, CutShort>> + 'static {
    let sender = Sender {
        local: context.local.clone(),
        connection: context.connection.clone(),
        verdicts: Vec::with_capacity(values.len()),
        waiting: values.into_iter(),
        begun: VecDeque::new(),
        _hurry: context.connection.hurry(reservation.hold()),
        _reservation: reservation,
    };
    stream::unfold(sender, async |mut sender| {
        let piece = sender.next_piece().await?;
        Some((Ok(piece), sender))
    })
}

impl<D: Device> Sender<D> {
    async fn next_piece(&mut self) -> Option<BodyPiece> {
        loop {
            self.begin_values();
            let Some(value) = self.begun.front() else {
                let verdicts = std::mem::take(&mut self.verdicts);
                return (!verdicts.is_empty()).then(|| BodyPiece::heap(verdicts, None));
            };
            if value.unsent > 0 {
                return Some(self.next_of_first().await);
            }
            let verdict = value.download.as_ref().err().copied().unwrap_or(Verdict::Whole);
            self.verdicts.push(verdict as u8);
            self.begun.pop_front();
            if self.verdicts.len().is_multiple_of(VALUES_AT_ONCE) {
                yield_now().await;
            }
        }
    }

    fn begin_values(&mut self) {
        while self.begun.len() < VALUES_AT_ONCE
            && let Some(value) = self.waiting.next()
        {
            let unsent = value.bytes();
            let mut download = BodyDownload::new(&self.local, &self.connection, value.object, value.range);
            // A large value keeps the device busy by itself.
            if unsent <= CHUNK_BYTES as u64 {
                download.reader.start_early();
            }
            self.begun.push_back(Begun {
                download: Ok(download),
                unsent,
            });
        }
    }

    async fn next_of_first(&mut self) -> BodyPiece {
        let (first, later) = self.begun.make_contiguous().split_first_mut().expect("there is one");
        if let Ok(download) = &mut first.download {
            match next_chunk(download, later, &self.local, &self.connection).await {
                Ok(piece) => {
                    first.unsent -= piece.remaining() as u64;
                    return piece;
                }
                Err(error) => first.download = Err(verdict_on(&error)),
            }
        }
        yield_now().await;
        let zeros = vec![0; to_usize(first.unsent).min(CHUNK_BYTES)];
        first.unsent -= zeros.len() as u64;
        BodyPiece::heap(zeros, None)
    }
}

fn verdict_on(error: &StoreError) -> Verdict {
    log::error!("a value of a batch could not be read: {error}");
    match error {
        StoreError::EvictedAsDamaged(_) => Verdict::Missing,
        StoreError::Damaged { .. } => Verdict::Damaged,
        _ => Verdict::Unreadable,
    }
}

/// The next bytes of a value that has some left. The later values give up their buffers whenever others need them.
async fn next_chunk<D: Device>(
    download: &mut BodyDownload<D>,
    later: &mut [Begun<D>],
    local: &LocalStore<D>,
    connection: &Connection,
) -> Result<BodyPiece, StoreError> {
    let mut chunk = std::pin::pin!(download.next_chunk());
    let mut backlog = connection.backlog_begins().fuse();
    let mut has_had_backlog = false;
    let chunk = std::future::poll_fn(|context| {
        let polled = chunk.as_mut().poll(context);
        has_had_backlog |= backlog.poll_unpin(context).is_ready();
        if has_had_backlog || local.pool().is_short() {
            let downloads = later.iter_mut().filter_map(|value| value.download.as_mut().ok());
            downloads.for_each(|download| download.reader.release_buffers());
        }
        polled
    });
    Ok(piece_of(chunk.await?.expect("the value has bytes left")))
}
