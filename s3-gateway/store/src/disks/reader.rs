//! Reading a range of content, ahead of its consumer. No byte is handed out before its chunk's checksum has passed.

use std::collections::VecDeque;
use std::ops::{Deref, Range};
use std::rc::Rc;

use futures_util::FutureExt;
use kantele_runtime::{Buffer, Device, to_usize, yield_now};
use smallvec::SmallVec;

use super::io::{Disks, Io};
use crate::format::blob::CHUNKS_PER_TABLE;
use crate::format::{Address, BLOCK_BYTES, Extent, checksum, narrow};
use crate::limits::CHUNK_BYTES;
use crate::space::Blob;
use crate::{Content, Error};

const READS_IN_FLIGHT_DEFAULT: usize = 4;
/// On some devices each submission is a system call.
const SUBMITS_PER_TURN: usize = 8;
const CHUNK: u64 = CHUNK_BYTES as u64;
const BYTES_PER_TABLE: u64 = CHUNKS_PER_TABLE as u64 * CHUNK;

/// Verified bytes, in the buffer that the device read them into.
pub struct Chunk {
    pub buffer: Buffer,
    pub range: Range<usize>,
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

/// A read in flight. Reads are taken in order, so a table block is taken before the data that it covers.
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
        /// As offsets in the buffer.
        wanted: Range<usize>,
    },
}

pub struct Reader<D: Device> {
    disks: Rc<Disks<D>>,
    content: Content,
    /// What has not been submitted yet.
    range: Range<u64>,
    in_flight: VecDeque<Read>,
    in_flight_max: usize,
    read_bytes_max: usize,
    verifies: bool,
    /// The content's bytes that the table block submitted last covers.
    covered: Range<u64>,
    /// The checksums in the table block taken last.
    table: Vec<u32>,
}

impl<D: Device> Reader<D> {
    pub(crate) fn new(disks: Rc<Disks<D>>, content: Content, range: Range<u64>) -> Self {
        assert!(range.start <= range.end && range.end <= content.bytes());
        Self {
            disks,
            content,
            range,
            in_flight: VecDeque::new(),
            in_flight_max: READS_IN_FLIGHT_DEFAULT,
            read_bytes_max: usize::MAX,
            verifies: true,
            covered: 0..0,
            table: Vec::new(),
        }
    }

    /// Safe to drop and call again. After an error, the reader is only good for dropping.
    pub async fn next(&mut self) -> Result<Option<Chunk>, Error> {
        loop {
            self.disks.lease.confirm().await?;
            if self.in_flight.is_empty() {
                if self.range.is_empty() {
                    return Ok(None);
                }
                // Waiting for a buffer is safe only here, where this reader holds none.
                let buffer = self.disks.pool.acquire().await?;
                self.submit(buffer)?;
            }
            let buffer = self.oldest_filled().await?;
            let Read { piece, kind, .. } = self.in_flight.pop_front().expect("it has just been waited for");
            match kind {
                ReadKind::Table(number) => self.take_table(piece.blob(), number, &buffer)?,
                ReadKind::Data { span, wanted } => {
                    self.verify(piece.blob(), span, &buffer)?;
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

    /// For a consumer that does not want the processor to touch the bytes, and checks them itself.
    pub fn skip_verification(&mut self) {
        self.verifies = false;
    }

    /// Forgets what was read ahead, for a consumer that will not be back soon.
    pub fn release_buffers(&mut self) {
        for read in self.in_flight.drain(..) {
            match read.kind {
                ReadKind::Table(_) => self.covered = 0..0,
                ReadKind::Data { wanted, .. } => self.range.start -= wanted.len() as u64,
            }
        }
    }

    /// Waits for the oldest read, and submits others meanwhile.
    async fn oldest_filled(&mut self) -> Result<Buffer, Error> {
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
        let in_flight_max = if self.disks.are_memory.get() {
            1
        } else {
            self.in_flight_max
        };
        for _ in 0..SUBMITS_PER_TURN {
            if self.in_flight.len() >= in_flight_max || self.range.is_empty() {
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
        let (piece, piece_start) = self.content.piece_at(self.range.start);
        let blob = piece.blob();
        let wanted = self.range.start - piece_start..self.range.end - piece_start;
        let table = wanted.start / BYTES_PER_TABLE;
        let table_end = blob.bytes.min((table + 1) * BYTES_PER_TABLE);

        if self.verifies && Blob::table_blocks(blob.bytes) > 0 && !self.covered.contains(&self.range.start) {
            let block = Extent::block(table_address(blob, to_usize(table)));
            let io = self.disks.start_read(buffer, &[block], piece.clone())?;
            self.in_flight.push_back(Read {
                io,
                piece: piece.clone(),
                kind: ReadKind::Table(to_usize(table)),
            });
            self.covered = piece_start + table * BYTES_PER_TABLE..piece_start + table_end;
            return Ok(());
        }

        let start = wanted.start / CHUNK * CHUNK;
        let bytes_max = buffer.bytes().min(self.read_bytes_max) as u64;
        let end = (start + bytes_max)
            .min(wanted.end.next_multiple_of(CHUNK))
            .min(table_end);
        let extents: SmallVec<[Extent; 2]> = blob
            .allocation
            .map(Blob::data_blocks(start)..Blob::data_blocks(end))
            .collect();
        let io = self.disks.start_read(buffer, &extents, piece.clone())?;
        let wanted_end = wanted.end.min(end);
        let wanted = to_usize(wanted.start - start)..to_usize(wanted_end - start);
        self.in_flight.push_back(Read {
            io,
            piece: piece.clone(),
            kind: ReadKind::Data {
                span: start..end,
                wanted,
            },
        });
        self.range.start = piece_start + wanted_end;
        Ok(())
    }

    fn take_table(&mut self, blob: &Blob, number: usize, buffer: &[u8]) -> Result<(), Error> {
        let block = &buffer[..BLOCK_BYTES];
        if checksum(block) != blob.checksums[number] {
            return Err(self.disks.damaged(table_address(blob, number)));
        }
        self.table = block.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        Ok(())
    }

    fn verify(&self, blob: &Blob, span: Range<u64>, buffer: &[u8]) -> Result<(), Error> {
        if !self.verifies {
            return Ok(());
        }
        let checksums = if Blob::table_blocks(blob.bytes) == 0 {
            &blob.checksums[..]
        } else {
            &self.table[..]
        };
        let chunks = buffer[..to_usize(span.end - span.start)].chunks(CHUNK_BYTES);
        for (chunk, offset) in chunks.zip(span.step_by(CHUNK_BYTES)) {
            if checksum(chunk) != checksums[to_usize(offset % BYTES_PER_TABLE / CHUNK)] {
                return Err(self.disks.damaged(blob.allocation.address(Blob::data_blocks(offset))));
            }
        }
        Ok(())
    }
}

fn table_address(blob: &Blob, number: usize) -> Address {
    blob.allocation
        .address(Blob::data_blocks(blob.bytes) + narrow::<u32, _>(number))
}
