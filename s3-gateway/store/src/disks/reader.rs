//! Reading a range of content, ahead of its consumer.
//!
//! Invariants:
//! - No byte is handed out before its chunk's checksum has passed, unless the consumer checks the bytes itself.
//! - Reads are taken in the order of their submission, and a table block is submitted before the data that it covers.
//! - One read covers whole chunks of one piece, under one table block.
//! - A reader waits for a buffer only while it holds none, so readers cannot deadlock on a pool.
//! - A read into the consumer's window is only a shortcut. Another process can spoil it, so its failure proves nothing:
//!   its bytes are wiped, and are read again into a buffer.
//! - An error is reported only once the device has let go of the window, or else the error is the device's time-out.

use std::collections::VecDeque;
use std::ops::{Deref, Range};
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use kantele_runtime::{Buffer, Device, ForeignSpan, IoError, Lender, to_usize, yield_now};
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
/// The most that one read moves from memory into a window. Smaller reads take more turns, and larger ones have left
/// the processor's cache before they are verified.
const RAM_DIRECT_BYTES_MAX: usize = 8 * CHUNK_BYTES;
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
    /// Whole chunks that go straight into the consumer's window, as offsets in the piece.
    Direct { span: Range<u64>, memory: Rc<ForeignSpan> },
}

/// The next read of data.
struct Plan {
    /// The whole chunks that are read, as offsets in the piece.
    span: Range<u64>,
    /// The bytes of those chunks that the consumer asked for, as offsets in the piece.
    wanted: Range<u64>,
    extents: SmallVec<[Extent; 2]>,
}

/// Reads a range of one content from its start to its end.
pub struct Reader<D: Device> {
    disks: Rc<Disks<D>>,
    content: Content,
    /// The bytes of the content for which no read has been submitted yet.
    unread: Range<u64>,
    /// Where in the content the range starts.
    start: u64,
    /// How many bytes of the range have been handed out, or are in the window.
    position: u64,
    /// Memory for the whole range, into which the device reads where it can.
    window: Option<Box<dyn Lender>>,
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
            start: range.start,
            position: 0,
            window: None,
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
            let error = match self.next_verified().await {
                Ok(chunk) => return Ok(chunk),
                Err(error) => error,
            };
            self.leave_window().await?;
            match error {
                Error::Damaged { .. } if self.eviction.is_some() => self.damage = Some(error),
                _ => return Err(error),
            }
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
                if !self.submit_direct()? {
                    // Waiting for a buffer is safe only here, where this reader holds none.
                    let buffer = self.disks.pool.acquire().await?;
                    self.submit(buffer)?;
                }
            }
            self.read_ahead_until_oldest_ends().await?;
            if matches!(self.in_flight[0].kind, ReadKind::Direct { .. }) {
                self.take_direct().await?;
                continue;
            }
            let buffer = self.in_flight[0].io.filled(&self.disks).await?;
            let read = self.in_flight.pop_front().expect("it has just been waited for");
            match read.kind {
                ReadKind::Table(number) => self.take_table(read.piece.blob(), number, &buffer)?,
                ReadKind::Data { span, wanted } => {
                    self.verify(read.piece.blob(), span, |chunk| checksum(&buffer[chunk]))?;
                    self.position += wanted.len() as u64;
                    return Ok(Some(Chunk { buffer, range: wanted }));
                }
                ReadKind::Direct { .. } => unreachable!("it has been taken above"),
            }
        }
    }

    /// Waits for the oldest read, which goes into the window, and verifies it there.
    async fn take_direct(&mut self) -> Result<(), Error> {
        let is_read = self.in_flight[0].io.done(&self.disks).await.is_ok();
        let Read { piece, kind, .. } = &self.in_flight[0];
        let ReadKind::Direct { span, memory } = kind else {
            unreachable!("the caller has looked");
        };
        let checksum_of = |chunk| memory.checksum(chunk, checksum);
        if !is_read || self.verify(piece.blob(), span.clone(), checksum_of).is_err() {
            return self.leave_window().await;
        }
        self.position += span.end - span.start;
        self.in_flight.pop_front();
        Ok(())
    }

    /// Stops reading into the window: waits for those reads, wipes what they brought, and forgets all that was read
    /// ahead. Fails if the device keeps some of the window past its deadline.
    pub async fn leave_window(&mut self) -> Result<(), Error> {
        self.window = None;
        let mut outcome = Ok(());
        for read in &mut self.in_flight {
            let ReadKind::Direct { memory, .. } = &read.kind else {
                continue;
            };
            if let Err(error) = read.io.done(&self.disks).await
                && let Error::Io {
                    cause: IoError::TimedOut,
                    ..
                } = error
            {
                outcome = Err(error);
            }
            memory.wipe();
        }
        self.release_buffers();
        outcome
    }

    /// Lets the device read straight into a window that is as long as the range. [`Reader::next`] then returns only the
    /// bytes for which that cannot be done. A consumer that gives up before the end calls [`Reader::leave_window`].
    pub fn read_into(&mut self, window: Box<dyn Lender>) {
        self.window = Some(window);
    }

    /// Where in the range the chunk that was returned last ends.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Submits the first reads without waiting for them, as far as the pool can spare buffers.
    pub fn start_early(&mut self) {
        // The next call of `next` meets the same failure.
        let _ = self.read_ahead();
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
                ReadKind::Direct { span, .. } => self.unread.start -= span.end - span.start,
            }
        }
    }

    /// Submits further reads, until there are enough or the oldest has ended.
    async fn read_ahead_until_oldest_ends(&mut self) -> Result<(), Error> {
        while self.read_ahead()? && !self.in_flight[0].io.has_ended() {
            yield_now().await;
        }
        Ok(())
    }

    /// Submits as many reads as fit in one turn, and returns whether more may be wanted.
    fn read_ahead(&mut self) -> Result<bool, Error> {
        // Reading ahead of memory would only push the bytes out of the processor's cache.
        let in_flight_max = if self.disks.are_memory() { 1 } else { self.in_flight_max };
        for _ in 0..SUBMITS_PER_TURN {
            if self.in_flight.len() >= in_flight_max || self.unread.is_empty() {
                return Ok(false);
            }
            if self.submit_direct()? {
                continue;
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
        if self.needs_table(&piece) {
            self.submit_table(buffer, piece, piece_start)
        } else {
            self.submit_data(buffer, piece, piece_start)
        }
    }

    fn needs_table(&self, piece: &Content) -> bool {
        let has_tables = blob::table_blocks(piece.bytes()) > 0;
        self.verifies && has_tables && !self.covered.contains(&self.unread.start)
    }

    /// Submits the next read if it can go straight into the window, and returns whether it has.
    fn submit_direct(&mut self) -> Result<bool, Error> {
        let Some(window) = &self.window else { return Ok(false) };
        let (piece, piece_start) = self.content.piece_at(self.unread.start);
        if self.needs_table(piece) {
            return Ok(false);
        }
        let Some(Plan { span, extents, .. }) = self.plan_direct(piece, piece_start) else {
            return Ok(false);
        };
        let bytes = to_usize(span.end - span.start);
        let Some(alignment) = self.disks.foreign_alignment(&extents)? else {
            return Ok(false);
        };
        let offset = to_usize(self.unread.start - self.start);
        let Some(memory) = window.lend(offset..offset + bytes, alignment) else {
            return Ok(false);
        };

        let memory = Rc::new(memory);
        let piece = piece.clone();
        let io = self.disks.start_foreign_read(memory.clone(), &extents, piece.clone())?;
        let kind = ReadKind::Direct { span, memory };
        self.in_flight.push_back(Read { io, piece, kind });
        self.unread.start += bytes as u64;
        Ok(true)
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

    /// The next read, if it can go straight into the window.
    fn plan_direct(&self, piece: &Content, piece_start: u64) -> Option<Plan> {
        let larger = self.disks.are_memory().then_some(RAM_DIRECT_BYTES_MAX);
        let sizes = larger.into_iter().chain([self.disks.pool.buffer_bytes()]);
        let mut plans = sizes.map(|bytes_max| self.plan(piece, piece_start, bytes_max));
        // The device writes whole blocks, and must write nothing that was not asked for.
        plans.find(|plan| plan.wanted == plan.span && to_usize(plan.span.end).is_multiple_of(BLOCK_BYTES))
    }

    fn plan(&self, piece: &Content, piece_start: u64, bytes_max: usize) -> Plan {
        // These offsets are all counted from the start of the piece.
        let wanted_start = self.unread.start - piece_start;
        let range_end = self.unread.end - piece_start;
        let start = wanted_start / CHUNK * CHUNK;
        let buffer_end = start + bytes_max.min(self.read_bytes_max) as u64;
        let table_end = table_span(piece.blob(), start).end;
        let end = range_end.next_multiple_of(CHUNK).min(buffer_end).min(table_end);
        let wanted_end = range_end.min(end);
        debug_assert!(wanted_start < wanted_end, "every read brings the reader forward");

        let blocks = blob::data_blocks(start)..blob::data_blocks(end);
        Plan {
            span: start..end,
            wanted: wanted_start..wanted_end,
            extents: piece.blob().layout.map(blocks).collect(),
        }
    }

    fn submit_data(&mut self, buffer: Buffer, piece: Content, piece_start: u64) -> Result<(), Error> {
        let Plan { span, wanted, extents } = self.plan(&piece, piece_start, buffer.bytes());
        let io = self.disks.start_read(buffer, &extents, piece.clone())?;

        let kind = ReadKind::Data {
            wanted: to_usize(wanted.start - span.start)..to_usize(wanted.end - span.start),
            span,
        };
        self.in_flight.push_back(Read { io, piece, kind });
        self.unread.start = piece_start + wanted.end;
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

    /// Checks each chunk of a span of the blob, which has been read. `checksum_of` takes offsets in the span.
    fn verify(
        &self,
        blob: BlobView<'_>,
        span: Range<u64>,
        checksum_of: impl Fn(Range<usize>) -> u32,
    ) -> Result<(), Error> {
        if !self.verifies {
            return Ok(());
        }
        let checksums = if blob::table_blocks(blob.bytes) == 0 {
            blob.checksums
        } else {
            &self.table[..]
        };
        for offset in span.clone().step_by(CHUNK_BYTES) {
            let chunk = to_usize(offset - span.start)..to_usize(span.end.min(offset + CHUNK) - span.start);
            let expected = checksums[to_usize(offset % BYTES_PER_TABLE / CHUNK)];
            if checksum_of(chunk) != expected {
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
