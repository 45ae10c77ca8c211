//! Reading a range of content, ahead of its consumer. No byte is handed out before its chunk's checksum has passed.

use std::collections::VecDeque;
use std::ops::{Deref, Range};
use std::rc::Rc;

use futures_util::Stream;
use kantele_runtime::{Buffer, Device, to_usize};
use smallvec::SmallVec;

use crate::content::{Blob, CHUNKS_PER_TABLE};
use crate::disks::{Disks, Io};
use crate::format::{BLOCK_BYTES, Extent, checksum};
use crate::limits::CHUNK_BYTES;
use crate::{Content, Error};

const READS_IN_FLIGHT_MAX: usize = 4;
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

struct Read {
    io: Io<Content>,
    piece: Content,
    /// The whole chunks that are read, as offsets in the piece.
    span: Range<u64>,
    wanted: Range<usize>,
    checksums: SmallVec<[u32; 4]>,
}

pub struct Reader<D: Device> {
    disks: Rc<Disks<D>>,
    content: Content,
    /// What has not been submitted yet.
    range: Range<u64>,
    in_flight: VecDeque<Read>,
    read_bytes_max: usize,
    verifies: bool,
    /// The table block in use: the content's bytes that it covers, and their checksums.
    table: (Range<u64>, Vec<u32>),
}

impl<D: Device> Reader<D> {
    pub(crate) fn new(disks: Rc<Disks<D>>, content: Content, range: Range<u64>) -> Self {
        assert!(range.start <= range.end && range.end <= content.bytes());
        Self {
            disks,
            content,
            range,
            in_flight: VecDeque::new(),
            read_bytes_max: usize::MAX,
            verifies: true,
            table: (0..0, Vec::new()),
        }
    }

    /// After an error, the reader is only good for dropping.
    pub async fn next(&mut self) -> Result<Option<Chunk>, Error> {
        if self.in_flight.is_empty() {
            if self.range.is_empty() {
                return Ok(None);
            }
            // Waiting for buffers is safe only here, where this reader holds none.
            if self.needs_table() {
                self.load_table().await?;
            }
            let buffer = self.disks.pool.acquire().await;
            self.submit(buffer)?;
        }
        // Reading ahead of memory would only push the bytes out of the processor's cache.
        let in_flight_max = if self.disks.are_memory.get() { 1 } else { READS_IN_FLIGHT_MAX };
        while self.in_flight.len() < in_flight_max && !self.range.is_empty() && !self.needs_table() {
            let Some(buffer) = self.disks.pool.try_acquire_spare() else { break };
            self.submit(buffer)?;
        }

        let read = &mut self.in_flight[0];
        let buffer = read.io.filled(&self.disks).await?;
        let chunks = buffer[..to_usize(read.span.end - read.span.start)].chunks(CHUNK_BYTES);
        if self.verifies
            && let Some(bad) = chunks.zip(&read.checksums).position(|(chunk, &expected)| checksum(chunk) != expected)
        {
            let block = Blob::data_blocks(read.span.start + bad as u64 * CHUNK);
            return Err(self.disks.damaged(read.piece.blob().allocation.address(block)));
        }
        Ok(self.in_flight.pop_front().map(|read| Chunk { buffer, range: read.wanted }))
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
        self.range.start -= self.in_flight.drain(..).map(|read| read.wanted.len() as u64).sum::<u64>();
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Chunk, Error>> {
        futures_util::stream::try_unfold(self, async |mut reader| Ok(reader.next().await?.map(|chunk| (chunk, reader))))
    }

    fn needs_table(&self) -> bool {
        let (piece, _) = self.content.piece_at(self.range.start);
        Blob::table_blocks(piece.bytes()) > 0 && !self.table.0.contains(&self.range.start)
    }

    async fn load_table(&mut self) -> Result<(), Error> {
        let (piece, piece_start) = self.content.piece_at(self.range.start);
        let (blob, table) = (piece.blob(), (self.range.start - piece_start) / BYTES_PER_TABLE);
        let address = blob.allocation.address(Blob::data_blocks(blob.bytes) + crate::format::narrow::<u32, _>(table));
        let buffer = self.disks.read(Extent::block(address), piece.clone()).await?;
        if checksum(&buffer[..BLOCK_BYTES]) != blob.checksums[to_usize(table)] {
            return Err(self.disks.damaged(address));
        }
        let covered =
            piece_start + table * BYTES_PER_TABLE..piece_start + blob.bytes.min((table + 1) * BYTES_PER_TABLE);
        self.table = (covered, buffer[..BLOCK_BYTES].as_chunks().0.iter().copied().map(u32::from_le_bytes).collect());
        Ok(())
    }

    fn submit(&mut self, buffer: Buffer) -> Result<(), Error> {
        let (piece, piece_start) = self.content.piece_at(self.range.start);
        let blob = piece.blob();
        let (covered, checksums) = match Blob::table_blocks(blob.bytes) {
            0 => (0..blob.bytes, &blob.checksums[..]),
            _ => (self.table.0.start - piece_start..self.table.0.end - piece_start, &self.table.1[..]),
        };
        let wanted = self.range.start - piece_start..self.range.end - piece_start;
        let start = wanted.start / CHUNK * CHUNK;
        let end = (start + buffer.bytes().min(self.read_bytes_max) as u64)
            .min(wanted.end.next_multiple_of(CHUNK))
            .min(covered.end);
        let checksums = checksums
            [to_usize((start - covered.start) / CHUNK)..to_usize((end - covered.start).div_ceil(CHUNK))]
            .into();

        let extents: SmallVec<[Extent; 2]> =
            blob.allocation.map(Blob::data_blocks(start)..Blob::data_blocks(end)).collect();
        let io = self.disks.start_read(buffer, &extents, piece.clone())?;
        let wanted_end = wanted.end.min(end);
        let wanted = to_usize(wanted.start - start)..to_usize(wanted_end - start);
        self.in_flight.push_back(Read { io, piece: piece.clone(), span: start..end, wanted, checksums });
        self.range.start = piece_start + wanted_end;
        Ok(())
    }
}
