//! A checkpoint: the whole index as a stream of records, cut into frames that lie wherever there was room.

use futures_util::{StreamExt, stream};
use kantele_runtime::{Device, yield_now};

use super::recovery::{RecordSink, Recovery};
use crate::disks::Disks;
use crate::format::Head;
use crate::format::{Address, BLOCK_BYTES, Directory, Extent, Frame, Link, Malformed, Record, checksum, narrow};
use crate::space::{Content, Space};
use crate::{Error, OpenError};

const ENTRIES_PER_SLICE: usize = 64;
const BYTES_PER_SLICE: usize = 32 << 10;
const READS_IN_FLIGHT: usize = 4;

#[derive(Default)]
pub struct Checkpoint {
    pub root: Option<Link>,
    pub extents: Vec<Extent>,
}

impl Checkpoint {
    pub fn blocks(&self) -> u64 {
        self.extents.iter().map(|extent| u64::from(extent.blocks)).sum()
    }

    /// Writes into an empty checkpoint, but does not flush. After a failure it lists the extents that it had taken.
    pub async fn write<D: Device>(
        &mut self,
        disks: &Disks<D>,
        space: &Space,
        entries: impl Iterator<Item = (Head, Content)>,
    ) -> Result<(), Error> {
        let extents = &mut self.extents;
        let mut stream = Stream {
            disks,
            space,
            extents,
            pending: Vec::new(),
            next_record: 0,
            frames: Vec::new(),
            slice: (0, 0),
        };
        for (head, content) in entries {
            if content.is_joined() {
                for piece in content.pieces() {
                    stream.push(Record::Piece(piece.clone())).await?;
                }
                stream
                    .push(Record::Gather(head, narrow(content.pieces().count())))
                    .await?;
            } else {
                stream.push(Record::Put(head, content)).await?;
            }
        }
        while !stream.pending.is_empty() {
            stream.write_frame().await?;
        }

        let frames = stream.frames;
        // Back to front, since each block carries the checksum of the next.
        for frames in frames.chunks(Directory::FRAMES_MAX).rev() {
            let block = Directory {
                next: self.root,
                frames: frames.to_vec(),
            }
            .encode();
            let copies = space.allocate_directory()?;
            self.extents.extend(copies.map(Extent::block));
            for address in copies {
                disks.write(address, &block, ()).await?;
            }
            self.root = Some(Link {
                copies,
                checksum: checksum(&block),
            });
            yield_now().await;
        }
        Ok(())
    }

    pub async fn load<D: Device>(
        disks: &Disks<D>,
        root: Option<Link>,
        recovery: &mut Recovery<impl RecordSink>,
    ) -> Result<Self, OpenError> {
        let mut this = Self {
            root,
            extents: Vec::new(),
        };
        let frames = this.load_directory(disks, recovery).await?;
        this.extents.extend(frames.iter().map(|frame| frame.extent));

        let reads = stream::iter(&frames).map(async |frame| (frame, disks.read(frame.extent, ()).await));
        let mut reads = std::pin::pin!(reads.buffered(READS_IN_FLIGHT));
        // The start of a record that goes on in the next frame; `None` after damage, until a record starts again.
        let mut pending = Some(Vec::new());
        while let Some((frame, read)) = reads.next().await {
            let address = frame.extent.start;
            match read.as_ref().map(|buffer| &buffer[..frame.bytes as usize]) {
                Ok(bytes) if checksum(bytes) == frame.checksum => {
                    let skipped = if pending.is_some() {
                        0
                    } else {
                        frame.first_record as usize
                    };
                    if skipped < bytes.len() {
                        let records = pending.get_or_insert_default();
                        records.extend_from_slice(&bytes[skipped..]);
                        let whole = whole_records(records);
                        recovery.apply(disks, "checkpoint", address, &records[..whole]).await?;
                        records.drain(..whole);
                    }
                    continue;
                }
                Ok(_) => recovery.report_damage(disks, "checkpoint", address, "a frame fails its checksum")?,
                Err(error) => recovery.tolerate(error.clone().into())?,
            }
            pending = None;
            recovery.sink.note_gap();
        }
        if let (Some(last), Some([_, ..])) = (frames.last(), pending.as_deref()) {
            recovery.report_damage(disks, "checkpoint", last.extent.start, "its last record ends early")?;
        }
        Ok(this)
    }

    async fn load_directory<D: Device>(
        &mut self,
        disks: &Disks<D>,
        recovery: &mut Recovery<impl RecordSink>,
    ) -> Result<Vec<Frame>, OpenError> {
        let (mut frames, mut next) = (Vec::new(), self.root);
        while let Some(link) = next.take() {
            let copies = link.copies.map(Extent::block);
            if self.extents.contains(&copies[0]) {
                recovery.report_damage(disks, "checkpoint", link.copies[0], "its directory runs in a circle")?;
                break;
            }
            self.extents.extend(copies);
            let mut directory = read_directory(disks, link.copies[0], link.checksum).await;
            if directory.is_err()
                && let Ok(spare) = read_directory(disks, link.copies[1], link.checksum).await
            {
                let device = disks.name(link.copies[0].device());
                log::warn!("a block of the checkpoint's directory on bdev {device:?} is damaged; using its copy");
                directory = Ok(spare);
            }
            match directory {
                Ok(directory) => {
                    frames.extend(directory.frames);
                    next = directory.next;
                }
                Err(error) => {
                    link.copies.into_iter().for_each(|copy| recovery.note_damage_at(copy));
                    recovery.tolerate(error)?;
                }
            }
        }
        Ok(frames)
    }
}

async fn read_directory<D: Device>(disks: &Disks<D>, at: Address, expected: u32) -> Result<Directory, OpenError> {
    let buffer = disks.read(Extent::block(at), ()).await?;
    let block = &buffer[..BLOCK_BYTES];
    let decoded = if checksum(block) == expected {
        Directory::decode(block)
    } else {
        Err(Malformed("its directory fails its checksum"))
    };
    decoded.map_err(|Malformed(cause)| OpenError::Damaged {
        part: "checkpoint",
        device: disks.name(at.device()),
        offset: at.byte_offset(),
        cause,
    })
}

fn whole_records(bytes: &[u8]) -> usize {
    let mut end = 0;
    while let Some(size) = Record::size(&bytes[end..]).filter(|size| end + size <= bytes.len()) {
        end += size;
    }
    end
}

struct Stream<'a, D: Device> {
    disks: &'a Disks<D>,
    space: &'a Space,
    extents: &'a mut Vec<Extent>,
    /// Encoded, but not yet in a frame.
    pending: Vec<u8>,
    /// The offset in `pending` of the first record that starts there.
    next_record: usize,
    frames: Vec<Frame>,
    /// The records and bytes since the last yield.
    slice: (usize, usize),
}

impl<D: Device> Stream<'_, D> {
    async fn push(&mut self, record: Record<Content>) -> Result<(), Error> {
        let before = self.pending.len();
        record.encode(&mut self.pending);
        self.slice = (self.slice.0 + 1, self.slice.1 + self.pending.len() - before);
        if self.slice.0 >= ENTRIES_PER_SLICE || self.slice.1 >= BYTES_PER_SLICE {
            self.slice = (0, 0);
            yield_now().await;
        }
        while self.pending.len() >= Frame::BYTES_MAX {
            self.write_frame().await?;
        }
        Ok(())
    }

    async fn write_frame(&mut self) -> Result<(), Error> {
        yield_now().await;
        let extent = self
            .space
            .allocate_checkpoint(narrow(self.pending.len().min(Frame::BYTES_MAX).div_ceil(BLOCK_BYTES)))?;
        self.extents.push(extent);
        let bytes = &self.pending[..self.pending.len().min(extent.bytes())];
        let first_record = narrow(self.next_record.min(bytes.len()));
        self.frames.push(Frame {
            extent,
            bytes: narrow(bytes.len()),
            checksum: checksum(bytes),
            first_record,
        });
        self.disks.write(extent.start, bytes, ()).await?;

        while self.next_record < bytes.len() {
            self.next_record += Record::size(&self.pending[self.next_record..]).expect("records are pushed whole");
        }
        self.next_record -= bytes.len();
        self.pending.drain(..bytes.len());
        Ok(())
    }
}
