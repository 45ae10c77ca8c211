//! Writing one upload to free extents. Nothing refers to them until a commit does, so giving up only frees them.
//!
//! Invariants:
//! - Space follows the bytes: a writer holds none before its first byte, and only a bounded step ahead after that.
//! - Every write in flight shares the allocation, so its extents are not reused under it.
//! - Every write but the last ends at a chunk's end, so each checksum is taken in one piece.
//! - A write that failed stays in the queue, so that [`Writer::finish`] cannot overlook it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use kantele_runtime::{Buffer, BufferPool, Device, yield_now};
use smallvec::SmallVec;

use super::handle::Store;
use crate::disks::{Disks, Io, unmap};
use crate::error::{Error, require_within};
use crate::format::blob::{self, CHUNKS_PER_TABLE};
use crate::format::extent_map::{self, EXTENTS_PER_BLOCK, LISTED_EXTENTS_MAX, MapSummary};
use crate::format::{BLOCK_BYTES, Extent, checksum, narrow};
use crate::limits::{CHUNK_BYTES, PART_BYTES_MAX};
use crate::space::{Allocation, Blob, Content, MappedBlob, Space};

const WRITES_IN_FLIGHT_MAX: usize = 8;

/// What one thread needs to move a store's data. Its writers share it.
pub(super) struct DataPath<D: Device> {
    pub store: Store<D>,
    pub disks: Rc<Disks<D>>,
    /// This thread's handle on the free space.
    pub space: Arc<Space>,
    /// The buffers that writes may hold. The rest of the pool is left to reads, even if every write hangs.
    pub write_share: BufferPool,
}

type SharedAllocation = Rc<RefCell<Allocation>>;

impl<D: Device> DataPath<D> {
    fn empty_allocation(&self) -> SharedAllocation {
        Rc::new(RefCell::new(Allocation::empty(self.space.clone())))
    }
}

/// What a writer does when the store has no room for it, even after evictions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WithoutRoom {
    Fail,
    Discard,
}

/// Takes the bytes of one upload in order, and makes a [`Content`] of them.
pub struct Writer<D: Device> {
    path: Rc<DataPath<D>>,
    allocation: SharedAllocation,
    /// The size that the upload has announced.
    bytes: u64,
    /// The bytes whose writes have been submitted.
    written: u64,
    /// The checksum of each chunk so far.
    checksums: Vec<u32>,
    in_flight: VecDeque<Io<SharedAllocation>>,
    without_room: WithoutRoom,
    /// Whether the writer only takes checksums. Its `finish` then fails with [`Error::Full`].
    is_discarding: bool,
}

impl<D: Device> Writer<D> {
    /// Fails if the upload would not fit now, so that a full store says so before any data has moved.
    pub(super) async fn begin(path: Rc<DataPath<D>>, bytes: u64, without_room: WithoutRoom) -> Result<Self, Error> {
        require_within("bytes in one upload", bytes, PART_BYTES_MAX)?;
        let space = &path.space;
        unmap::all_if_host_is_full(&path.disks, space).await;
        let require_room = async || space.require_room(blob::blocks(bytes));
        let room = path.store.with_room(require_room).await;
        let mut writer = Self {
            without_room,
            is_discarding: false,
            ..Self::discarding(path, bytes)
        };
        writer.bear_lack_of_room(room)?;
        Ok(writer)
    }

    pub(super) fn discarding(path: Rc<DataPath<D>>, bytes: u64) -> Self {
        Self {
            allocation: path.empty_allocation(),
            path,
            bytes,
            written: 0,
            checksums: Vec::new(),
            in_flight: VecDeque::new(),
            without_room: WithoutRoom::Discard,
            is_discarding: true,
        }
    }

    /// Passes on the outcome of a step that takes room, unless the writer is to go on without any.
    fn bear_lack_of_room(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        let lacks_room = outcome == Err(Error::Full);
        if self.without_room == WithoutRoom::Fail {
            self.note_refusal(if lacks_room { self.bytes } else { 0 });
            return outcome;
        }
        if !lacks_room {
            return outcome;
        }
        self.is_discarding = true;
        self.in_flight.clear();
        self.allocation = self.path.empty_allocation();
        Ok(())
    }

    fn note_refusal(&self, bytes: u64) {
        let refused_bytes = &self.path.store.shared.refused_bytes;
        // Every write comes here, and a store to the shared word would make the workers contend for it.
        if refused_bytes.load(Ordering::Relaxed) != bytes {
            refused_bytes.store(bytes, Ordering::Relaxed);
        }
    }

    /// The bytes that the writer has yet to be given.
    pub fn remaining(&self) -> u64 {
        self.bytes - self.written
    }

    /// The CRC32C of each chunk so far.
    pub fn checksums(&self) -> &[u32] {
        &self.checksums
    }

    /// Appends the start of a buffer: whole chunks, or all that remains. The buffer goes back to its pool when the
    /// device is done with it.
    ///
    /// It fails with [`Error::Full`] if others have meanwhile taken the room for the rest of the upload. After any
    /// error, the writer is only good for dropping, which frees its space.
    pub async fn write(&mut self, mut buffer: Buffer, bytes: usize) -> Result<(), Error> {
        let end = self.written + bytes as u64;
        assert!(end <= self.bytes);
        assert!(end == self.bytes || bytes.is_multiple_of(CHUNK_BYTES));
        if bytes == 0 {
            return Ok(());
        }
        let blocks = blob::data_blocks(self.written)..blob::data_blocks(end);
        if !self.is_discarding {
            let prepared = self.prepare_write(blocks.end, blob::blocks(self.bytes)).await;
            self.bear_lack_of_room(prepared)?;
        }

        self.checksums.extend(buffer[..bytes].chunks(CHUNK_BYTES).map(checksum));
        self.written = end;
        if self.is_discarding {
            return Ok(());
        }
        // What the buffer held before may be someone else's.
        buffer[bytes..bytes.next_multiple_of(BLOCK_BYTES)].fill(0);
        self.submit(buffer, blocks)
    }

    /// Waits for all writes, once all bytes have been given. The content is not durable until it has been committed.
    pub async fn finish(mut self) -> Result<Content, Error> {
        assert_eq!(self.remaining(), 0);
        if self.is_discarding {
            return Err(Error::Full);
        }
        let mut record_checksums = SmallVec::new();
        let table_blocks = blob::table_blocks(self.bytes);
        if table_blocks == 0 {
            record_checksums = SmallVec::from_slice(&self.checksums);
        }
        for number in 0..table_blocks {
            record_checksums.push(self.write_table(number).await?);
        }
        let mut data = self.take_allocation().await?;
        if data.layout().count() <= LISTED_EXTENTS_MAX {
            return Ok(Content::from(Blob {
                bytes: self.bytes,
                allocation: data,
                checksums: record_checksums,
            }));
        }

        data.shrink_to_fit();
        let summary = self.write_map(&data).await?;
        let recorded = Blob {
            bytes: self.bytes,
            allocation: self.take_allocation().await?,
            checksums: record_checksums,
        };
        Ok(Content::from(MappedBlob {
            recorded,
            summary,
            data: data.into(),
        }))
    }

    /// Waits for all writes, and returns the blocks that they went to. Further writes go to new ones.
    async fn take_allocation(&mut self) -> Result<Allocation, Error> {
        while !self.in_flight.is_empty() {
            self.finish_oldest().await?;
        }
        assert_eq!(Rc::strong_count(&self.allocation), 1, "finished writes hold no pin");
        let empty = Allocation::empty(self.path.space.clone());
        Ok(self.allocation.replace(empty))
    }

    /// Submits the map of a blob that has too many extents for its record.
    async fn write_map(&mut self, data: &Allocation) -> Result<MapSummary, Error> {
        let extent_count = data.layout().count();
        let map_blocks = extent_map::blocks(extent_count);
        let mut checksum = 0;
        for number in 0..map_blocks {
            // As for a table block, this cannot deadlock.
            let mut buffer = self.path.disks.acquire_for_write(&self.path.write_share).await?;
            self.prepare_write(number + 1, map_blocks).await?;
            let block = &mut buffer[..BLOCK_BYTES];
            extent_map::encode_block(data.layout().extents_from(number as usize * EXTENTS_PER_BLOCK), block);
            checksum = extent_map::chain_checksum(checksum, block);
            self.submit(buffer, number..number + 1)?;
            yield_now().await;
        }
        Ok(MapSummary {
            extent_count: narrow(extent_count),
            checksum,
        })
    }

    /// Submits the table block with this number, and returns its checksum.
    async fn write_table(&mut self, number: u32) -> Result<u32, Error> {
        // The writer's other buffers are with the device, which frees them without its help. So this cannot deadlock.
        let mut buffer = self.path.disks.acquire_for_write(&self.path.write_share).await?;
        let block = blob::data_blocks(self.bytes) + number;
        self.prepare_write(block + 1, blob::blocks(self.bytes)).await?;

        let table = &mut buffer[..BLOCK_BYTES];
        table.fill(0);
        let checksums = &self.checksums[number as usize * CHUNKS_PER_TABLE..];
        for (entry, checksum) in table.chunks_exact_mut(size_of::<u32>()).zip(checksums) {
            entry.copy_from_slice(&checksum.to_le_bytes());
        }
        let table_checksum = checksum(table);
        self.submit(buffer, block..block + 1)?;
        Ok(table_checksum)
    }

    /// Waits until a write that ends at this block, of so many in all, may be submitted: for a place in the queue, for its
    /// space, and last for the lease.
    async fn prepare_write(&mut self, end_block: u32, blob_blocks: u32) -> Result<(), Error> {
        if self.in_flight.len() == WRITES_IN_FLIGHT_MAX {
            self.finish_oldest().await?;
        }
        if self.allocation.borrow().blocks() < end_block {
            let grow = async || self.allocation.borrow_mut().grow(end_block, blob_blocks);
            self.path.store.with_room(grow).await?;
        }
        self.path.disks.lease.confirm().await
    }

    /// Submits the write of the start of a buffer to these blocks of the blob.
    fn submit(&mut self, buffer: Buffer, blocks: Range<u32>) -> Result<(), Error> {
        debug_assert!(self.in_flight.len() < WRITES_IN_FLIGHT_MAX);
        debug_assert!(blocks.end <= self.allocation.borrow().blocks());
        let extents: SmallVec<[Extent; 2]> = self.allocation.borrow().layout().map(blocks).collect();
        let write = self.path.disks.start_write(buffer, &extents, self.allocation.clone())?;
        self.in_flight.push_back(write);
        Ok(())
    }

    async fn finish_oldest(&mut self) -> Result<(), Error> {
        if let Err(error) = self.in_flight[0].done(&self.path.disks).await {
            self.path.store.shared.health.note_failure(&error);
            return Err(error);
        }
        self.in_flight.pop_front();
        Ok(())
    }
}
