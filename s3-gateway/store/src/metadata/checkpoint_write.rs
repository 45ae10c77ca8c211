//! Writing a checkpoint or a spill to free extents. Nothing points to it until the superblock does, so a crash here
//! harms nothing.
//!
//! Invariants:
//! - Each extent is listed in the checkpoint as soon as it is taken, so that the caller can free it after a failure.
//! - A frame is written only when the length of each record that starts in it is known.

use kantele_runtime::{Device, yield_now};

use super::checkpoint::Checkpoint;
use crate::disks::Disks;
use crate::error::Error;
use crate::format::{Directory, Extent, Frame, Head, Link, Record, blocks_for, checksum, narrow};
use crate::slice::{Slice, Work};
use crate::space::{Content, Space};

/// Cuts a stream of records into frames, and writes them. It does not flush.
pub struct FrameWriter<'a, D: Device> {
    disks: &'a Disks<D>,
    space: &'a Space,
    checkpoint: &'a mut Checkpoint,
    /// The bytes that are not yet in a frame. They may start and end in the middle of a record.
    pending: Vec<u8>,
    /// The offset from the start of `pending` of the first record that starts there or later.
    next_record: usize,
    /// The frames that have been written.
    frames: Vec<Frame>,
    slice: Slice,
}

impl<'a, D: Device> FrameWriter<'a, D> {
    /// A writer that fills in an empty checkpoint.
    pub fn new(disks: &'a Disks<D>, space: &'a Space, checkpoint: &'a mut Checkpoint) -> Self {
        assert!(checkpoint.root.is_none() && checkpoint.extents.is_empty());
        Self {
            disks,
            space,
            checkpoint,
            pending: Vec::new(),
            next_record: 0,
            frames: Vec::new(),
            slice: Slice::default(),
        }
    }

    /// Appends the records of an entry. Entries come in the order of their keys.
    pub async fn push_entry(&mut self, head: Head<'_>, content: &Content) -> Result<(), Error> {
        if content.is_joined() {
            for piece in content.pieces() {
                self.push(Record::Piece(piece)).await?;
            }
        }
        let piece_count = narrow(content.part_count());
        let record = match (content.is_joined(), content.is_shared()) {
            (false, false) => Record::Put(head, content),
            (false, true) => Record::PutShared(head, content),
            (true, false) => Record::Gather(head, piece_count),
            (true, true) => Record::GatherShared(head, piece_count),
        };
        self.push(record).await
    }

    async fn push(&mut self, record: Record<'_, &Content>) -> Result<(), Error> {
        let bytes_before = self.pending.len();
        record.encode(&mut self.pending);
        // Fetching the entry and letting it go count too.
        let work = Work::APPEND.plus(Work::bytes(self.pending.len() - bytes_before));
        self.slice.spend(work).await;
        while self.pending.len() >= Frame::BYTES_MAX {
            self.write_frame().await?;
        }
        Ok(())
    }

    /// Appends records that are encoded already. They may be cut anywhere.
    pub(super) async fn push_bytes(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.pending.extend_from_slice(bytes);
        self.slice.spend(Work::bytes(bytes.len())).await;
        while self.pending.len() >= Frame::BYTES_MAX + Record::LENGTH_BYTES {
            self.write_frame().await?;
        }
        Ok(())
    }

    /// Writes what is left of the records, and returns all frames in their order.
    pub async fn finish_frames(&mut self) -> Result<Vec<Frame>, Error> {
        while !self.pending.is_empty() {
            self.write_frame().await?;
        }
        Ok(std::mem::take(&mut self.frames))
    }

    /// Writes the start of the pending bytes: a frame's worth, or less if the free extent that it gets is smaller.
    async fn write_frame(&mut self) -> Result<(), Error> {
        // Checksumming and copying a frame is a slice of its own.
        yield_now().await;
        let wanted_bytes = self.pending.len().min(Frame::BYTES_MAX);
        let extent = self
            .space
            .allocate_checkpoint(narrow(blocks_for(wanted_bytes as u64)))?;
        self.checkpoint.extents.push(extent);

        let frame_bytes = wanted_bytes.min(extent.bytes());
        let contents = &self.pending[..frame_bytes];
        self.frames.push(Frame {
            extent,
            bytes: narrow(frame_bytes),
            checksum: checksum(contents),
            first_record: narrow(self.next_record.min(frame_bytes)),
        });
        self.disks.write(extent.start, contents, ()).await?;

        while self.next_record < frame_bytes {
            self.next_record += Record::size(&self.pending[self.next_record..]).expect("its length is pending");
        }
        self.next_record -= frame_bytes;
        self.pending.drain(..frame_bytes);
        Ok(())
    }

    /// Writes a directory that lists these frames, and then runs on into `next`. With no frames there is none.
    pub async fn write_directory(self, frames: &[Frame], mut next: Option<Link>) -> Result<(), Error> {
        // The chain is written from back to front, since each block carries the checksum of the next.
        for frames in frames.chunks(Directory::FRAMES_MAX).rev() {
            let frames = frames.to_vec();
            let block = Directory { next, frames }.encode();
            let copies = self.space.allocate_directory()?;
            self.checkpoint.extents.extend(copies.map(Extent::block));
            for address in copies {
                self.disks.write(address, &block, ()).await?;
            }
            next = Some(Link {
                copies,
                checksum: checksum(&block),
            });
            self.checkpoint.root = next;
            self.checkpoint.directory_blocks += 1;
            yield_now().await;
        }
        Ok(())
    }
}
