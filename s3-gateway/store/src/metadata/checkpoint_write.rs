//! Writing a checkpoint to free extents. Nothing points to it until the superblock does, so a crash here harms nothing.
//!
//! Invariants:
//! - Each extent is listed in the checkpoint as soon as it is taken, so that the caller can free it after a failure.
//! - Records are encoded whole, and only frames cut them.

use kantele_runtime::{Device, yield_now};

use super::checkpoint::Checkpoint;
use crate::disks::Disks;
use crate::error::Error;
use crate::format::{Directory, Extent, Frame, Head, Link, Record, blocks_for, checksum, narrow};
use crate::slice::{Slice, Work};
use crate::space::{Content, Space};

impl Checkpoint {
    /// Writes entries, in the order of their keys, into an empty checkpoint. It does not flush.
    pub async fn write<D: Device>(
        &mut self,
        disks: &Disks<D>,
        space: &Space,
        entries: impl Iterator<Item = (Head, Content)>,
    ) -> Result<(), Error> {
        assert!(self.root.is_none() && self.extents.is_empty());
        let mut writer = CheckpointWriter {
            disks,
            space,
            checkpoint: self,
            pending: Vec::new(),
            next_record: 0,
            frames: Vec::new(),
            slice: Slice::default(),
        };
        for (head, content) in entries {
            writer.push_entry(head, content).await?;
        }
        while !writer.pending.is_empty() {
            writer.write_frame().await?;
        }
        writer.write_directory().await
    }
}

struct CheckpointWriter<'a, D: Device> {
    disks: &'a Disks<D>,
    space: &'a Space,
    checkpoint: &'a mut Checkpoint,
    /// The bytes that are encoded, but not yet in a frame. They may start in the middle of a record.
    pending: Vec<u8>,
    /// The offset in `pending` of the first record that starts there.
    next_record: usize,
    /// The frames that have been written.
    frames: Vec<Frame>,
    slice: Slice,
}

impl<D: Device> CheckpointWriter<'_, D> {
    async fn push_entry(&mut self, head: Head, content: Content) -> Result<(), Error> {
        if !content.is_joined() {
            return self.push(Record::Put(head, content)).await;
        }
        for piece in content.pieces() {
            self.push(Record::Piece(piece.clone())).await?;
        }
        self.push(Record::Gather(head, narrow(content.part_count()))).await
    }

    async fn push(&mut self, record: Record<Content>) -> Result<(), Error> {
        let bytes_before = self.pending.len();
        record.encode(&mut self.pending);
        // Taking the entry out of its index counts too.
        self.slice.spend(Work::UPDATE).await;
        self.slice.spend(Work::bytes(self.pending.len() - bytes_before)).await;
        while self.pending.len() >= Frame::BYTES_MAX {
            self.write_frame().await?;
        }
        Ok(())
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
            self.next_record += Record::size(&self.pending[self.next_record..]).expect("records are pushed whole");
        }
        self.next_record -= frame_bytes;
        self.pending.drain(..frame_bytes);
        debug_assert!(self.next_record <= self.pending.len());
        Ok(())
    }

    /// Writes the chain from back to front, since each block carries the checksum of the next.
    async fn write_directory(self) -> Result<(), Error> {
        for frames in self.frames.chunks(Directory::FRAMES_MAX).rev() {
            let directory = Directory {
                next: self.checkpoint.root,
                frames: frames.to_vec(),
            };
            let block = directory.encode();
            let copies = self.space.allocate_directory()?;
            self.checkpoint.extents.extend(copies.map(Extent::block));
            for address in copies {
                self.disks.write(address, &block, ()).await?;
            }
            self.checkpoint.root = Some(Link {
                copies,
                checksum: checksum(&block),
            });
            yield_now().await;
        }
        Ok(())
    }
}
