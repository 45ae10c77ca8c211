//! Reading a range of content, ahead of its consumer.
//!
//! Invariants:
//! - No byte is handed out before its chunk's checksum has passed, unless the consumer checks the bytes itself.
//! - Reads are taken in the order of their submission, and a table block is submitted before the data that it covers.
//! - One read covers whole chunks of one piece, under one table block.
//! - A reader waits for a buffer only while it holds none, so readers cannot deadlock on a pool.

use std::collections::VecDeque;
use std::ops::{Deref, Range};
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use kantele_runtime::{Buffer, Device, to_usize, yield_now};
use smallvec::SmallVec;

use super::io::{Disks, Io};
use crate::error::Error;
use crate::format::blob::{self, CHUNKS_PER_TABLE};
use crate::format::{Address, BLOCK_BYTES, Extent, checksum, narrow};
use crate::limits::CHUNK_BYTES;
use crate::space::{BlobView, Content};

const READS_IN_FLIGHT_DEFAULT: usize = 4;
/// On some devices each submission is a system call.
const SUBMITS_PER_TURN: usize = 8;
const CHUNK: u64 = CHUNK_BYTES as u64;
/// The data that one table block has the checksums of.
const BYTES_PER_TABLE: u64 = CHUNKS_PER_TABLE as u64 * CHUNK;

/// Verified bytes, in the buffer that the device read them into.
pub struct Chunk {
    pub buffer: Buffer,
    /// Where in the buffer the bytes are.
    pub range: Range<usize>,
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

/// A read in flight.
struct Read {
    io: Io<Content>,
    piece: Content,
    kind: ReadKind,
}

enum ReadKind {
    /// The piece's table block with this number.
    Table(usize),
    Data {
        /// The whole chunks that are read, as offsets in the piece.
        span: Range<u64>,
        /// The bytes of those chunks that the consumer asked for, as offsets in the buffer.
        wanted: Range<usize>,
    },
}

/// Reads a range of one content from its start to its end.
pub struct Reader<D: Device> {
    disks: Rc<Disks<D>>,
    content: Content,
    /// The bytes of the content for which no read has been submitted yet.
    unread: Range<u64>,
    in_flight: VecDeque<Read>,
    in_flight_max: usize,
    read_bytes_max: usize,
    verifies: bool,
    /// The bytes of the content that the table block submitted last covers.
    covered: Range<u64>,
    /// The checksums in the table block taken last.
    table: Vec<u32>,
    /// Runs when damage is found, before that is reported. It returns whether it has evicted the object.
    eviction: Option<LocalBoxFuture<'static, bool>>,
    /// The damage that has been found, while `eviction` runs.
    damage: Option<Error>,
}

impl<D: Device> Reader<D> {
    pub(crate) fn new(disks: Rc<Disks<D>>, content: Content, range: Range<u64>) -> Self {
        assert!(range.start <= range.end);
        assert!(range.end <= content.bytes());
        Self {
            disks,
            content,
            unread: range,
            in_flight: VecDeque::new(),
            in_flight_max: READS_IN_FLIGHT_DEFAULT,
            read_bytes_max: usize::MAX,
            verifies: true,
            covered: 0..0,
            table: Vec::new(),
            eviction: None,
            damage: None,
        }
    }

    pub(crate) fn evict_if_damaged(&mut self, eviction: LocalBoxFuture<'static, bool>) {
        self.eviction = Some(eviction);
    }

    /// Returns the next bytes of the range, or `None` at its end. The future is safe to drop, and the call to repeat.
    /// After an error, the reader is only good for dropping.
    pub async fn next(&mut self) -> Result<Option<Chunk>, Error> {
        if self.damage.is_none() {
            match self.next_verified().await {
                Err(damage @ Error::Damaged { .. }) if self.eviction.is_some() => self.damage = Some(damage),
                outcome => return outcome,
            }
            self.release_buffers();
        }
        let eviction = self.eviction.as_mut().expect("damage is kept only for an eviction");
        let is_evicted = eviction.await;
        self.eviction = None;
        let damage = self.damage.take().expect("damage has been found");
        if is_evicted {
            return Err(Error::EvictedAsDamaged(damage.into()));
        }
        Err(damage)
    }

    async fn next_verified(&mut self) -> Result<Option<Chunk>, Error> {
        loop {
            self.disks.lease.confirm().await?;
            if self.in_flight.is_empty() {
                if self.unread.is_empty() {
                    return Ok(None);
                }
                // Waiting for a buffer is safe only here, where this reader holds none.
                let buffer = self.disks.pool.acquire().await?;
                self.submit(buffer)?;
            }
            let buffer = self.wait_for_oldest().await?;
            let read = self.in_flight.pop_front().expect("it has just been waited for");
            match read.kind {
                ReadKind::Table(number) => self.take_table(read.piece.blob(), number, &buffer)?,
                ReadKind::Data { span, wanted } => {
                    self.verify(read.piece.blob(), span, &buffer)?;
                    return Ok(Some(Chunk { buffer, range: wanted }));
                }
            }
        }
    }

    /// Sets how many reads the device gets at once, as far as the pool can spare buffers.
    pub fn set_depth(&mut self, reads: usize) {
        self.in_flight_max = reads;
    }

    /// Makes further reads smaller than a buffer. `bytes` is a number of whole chunks, or more than a buffer holds.
    pub fn limit_reads(&mut self, bytes: usize) {
        self.read_bytes_max = bytes;
    }

    /// Turns the checksums off, for a consumer that does not want the processor to touch the bytes, and checks them
    /// itself.
    pub fn skip_verification(&mut self) {
        self.verifies = false;
    }

    /// Forgets what was read ahead, for a consumer that will not be back soon.
    pub fn release_buffers(&mut self) {
        for read in self.in_flight.drain(..) {
            match read.kind {
                ReadKind::Table(_) => self.covered = 0..0,
                ReadKind::Data { wanted, .. } => self.unread.start -= wanted.len() as u64,
            }
        }
    }

    /// Waits for the oldest read, and submits others meanwhile.
    async fn wait_for_oldest(&mut self) -> Result<Buffer, Error> {
        while self.read_ahead()? {
            if let Some(filled) = self.in_flight[0].io.filled(&self.disks).now_or_never() {
                return filled;
            }
            yield_now().await;
        }
        self.in_flight[0].io.filled(&self.disks).await
    }

    /// Submits as many reads as fit in one turn, and returns whether more may be wanted.
    fn read_ahead(&mut self) -> Result<bool, Error> {
        // Reading ahead of memory would only push the bytes out of the processor's cache.
        let in_flight_max = if self.disks.are_memory() { 1 } else { self.in_flight_max };
        for _ in 0..SUBMITS_PER_TURN {
            if self.in_flight.len() >= in_flight_max || self.unread.is_empty() {
                return Ok(false);
            }
            let Some(buffer) = self.disks.pool.try_acquire_spare() else {
                return Ok(false);
            };
            self.submit(buffer)?;
        }
        Ok(true)
    }

    /// Submits the next read: of the table block that the next bytes need, or else of those bytes.
    fn submit(&mut self, buffer: Buffer) -> Result<(), Error> {
        let (piece, piece_start) = self.content.piece_at(self.unread.start);
        let piece = piece.clone();
        let has_tables = blob::table_blocks(piece.bytes()) > 0;
        if self.verifies && has_tables && !self.covered.contains(&self.unread.start) {
            self.submit_table(buffer, piece, piece_start)
        } else {
            self.submit_data(buffer, piece, piece_start)
        }
    }

    fn submit_table(&mut self, buffer: Buffer, piece: Content, piece_start: u64) -> Result<(), Error> {
        let span = table_span(piece.blob(), self.unread.start - piece_start);
        let number = to_usize(span.start / BYTES_PER_TABLE);
        let block = Extent::block(table_address(piece.blob(), number));
        let io = self.disks.start_read(buffer, &[block], piece.clone())?;

        let kind = ReadKind::Table(number);
        self.in_flight.push_back(Read { io, piece, kind });
        self.covered = piece_start + span.start..piece_start + span.end;
        Ok(())
    }

    fn submit_data(&mut self, buffer: Buffer, piece: Content, piece_start: u64) -> Result<(), Error> {
        // These offsets are all counted from the start of the piece.
        let wanted_start = self.unread.start - piece_start;
        let range_end = self.unread.end - piece_start;
        let start = wanted_start / CHUNK * CHUNK;
        let buffer_end = start + buffer.bytes().min(self.read_bytes_max) as u64;
        let table_end = table_span(piece.blob(), start).end;
        let end = range_end.next_multiple_of(CHUNK).min(buffer_end).min(table_end);
        let wanted_end = range_end.min(end);
        debug_assert!(wanted_start < wanted_end, "every read brings the reader forward");

        let blocks = blob::data_blocks(start)..blob::data_blocks(end);
        let extents: SmallVec<[Extent; 2]> = piece.blob().layout.map(blocks).collect();
        let io = self.disks.start_read(buffer, &extents, piece.clone())?;

        let kind = ReadKind::Data {
            span: start..end,
            wanted: to_usize(wanted_start - start)..to_usize(wanted_end - start),
        };
        self.in_flight.push_back(Read { io, piece, kind });
        self.unread.start = piece_start + wanted_end;
        Ok(())
    }

    /// Checks a table block that has been read, and keeps its checksums for the data that follows.
    fn take_table(&mut self, blob: BlobView<'_>, number: usize, buffer: &[u8]) -> Result<(), Error> {
        let block = &buffer[..BLOCK_BYTES];
        if checksum(block) != blob.checksums[number] {
            return Err(self.disks.damaged(table_address(blob, number)));
        }
        let (entries, _) = block.as_chunks();
        self.table.clear();
        self.table.extend(entries.iter().copied().map(u32::from_le_bytes));
        Ok(())
    }

    /// Checks each chunk of a span of the blob, which has been read into the start of the buffer.
    fn verify(&self, blob: BlobView<'_>, span: Range<u64>, buffer: &[u8]) -> Result<(), Error> {
        if !self.verifies {
            return Ok(());
        }
        let checksums = if blob::table_blocks(blob.bytes) == 0 {
            blob.checksums
        } else {
            &self.table[..]
        };
        let chunks = buffer[..to_usize(span.end - span.start)].chunks(CHUNK_BYTES);
        for (chunk, offset) in chunks.zip(span.step_by(CHUNK_BYTES)) {
            let expected = checksums[to_usize(offset % BYTES_PER_TABLE / CHUNK)];
            if checksum(chunk) != expected {
                let address = blob.layout.address(blob::data_blocks(offset));
                return Err(self.disks.damaged(address));
            }
        }
        Ok(())
    }
}

/// The bytes of a blob that are under the same table block as this offset. For a blob without tables, that is all.
fn table_span(blob: BlobView<'_>, offset: u64) -> Range<u64> {
    let start = offset / BYTES_PER_TABLE * BYTES_PER_TABLE;
    start..blob.bytes.min(start + BYTES_PER_TABLE)
}

/// Where a blob's table block with this number lies.
fn table_address(blob: BlobView<'_>, number: usize) -> Address {
    let number: u32 = narrow(number);
    blob.layout.address(blob::data_blocks(blob.bytes) + number)
}
