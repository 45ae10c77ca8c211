//! Reading a checkpoint at a mount. Spills are read in the same way.

use std::collections::BTreeSet;
use std::pin::pin;

use futures_util::{StreamExt, stream};
use kantele_runtime::{Device, yield_now};

use super::checkpoint::Checkpoint;
use super::recovery::{RecordSink, Recovery};
use crate::disks::Disks;
use crate::error::OpenError;
use crate::format::{Address, BLOCK_BYTES, Directory, Extent, Frame, Link, Malformed, Record, checksum};

const READS_IN_FLIGHT: usize = 4;
/// How errors name the checkpoint.
const PART: &str = "checkpoint";

impl Checkpoint {
    /// Gives the records of the checkpoint that starts at `root` to the recovery.
    pub async fn load<D: Device>(
        disks: &Disks<D>,
        root: Option<Link>,
        recovery: &mut Recovery<impl RecordSink>,
    ) -> Result<Self, OpenError> {
        let mut checkpoint = Self::at(root);
        let frames = checkpoint.load_directory(disks, PART, None, recovery).await?;
        load_frames(disks, PART, &frames, recovery).await?;
        Ok(checkpoint)
    }

    /// Follows the directory's chain to its end, or for `length` blocks. Returns the frames that it names, and lists
    /// them and its own blocks among the extents. `part` is for errors.
    pub(super) async fn load_directory<D: Device>(
        &mut self,
        disks: &Disks<D>,
        part: &'static str,
        length: Option<u32>,
        recovery: &mut Recovery<impl RecordSink>,
    ) -> Result<Vec<Frame>, OpenError> {
        let mut frames = Vec::new();
        let mut seen = BTreeSet::new();
        let mut next = self.root;
        while let Some(link) = next.take() {
            if !seen.insert(link.copies[0]) {
                recovery.report_damage(disks, part, link.copies[0], "its directory runs in a circle")?;
                break;
            }
            self.extents.extend(link.copies.map(Extent::block));
            self.directory_blocks += 1;
            match read_either_copy(disks, part, link).await {
                Ok(directory) => {
                    self.extents.extend(directory.frames.iter().map(|frame| frame.extent));
                    frames.extend(directory.frames);
                    if length == Some(self.directory_blocks) {
                        break;
                    }
                    next = directory.next;
                    if next.is_none() && length.is_some() {
                        recovery.report_damage(disks, part, link.copies[0], "its directory ends early")?;
                    }
                }
                Err(error) => {
                    for copy in link.copies {
                        recovery.note_damage_at(copy);
                    }
                    recovery.tolerate(error)?;
                }
            }
            yield_now().await;
        }
        Ok(frames)
    }
}

/// Reads a block of the directory. If both its copies fail, the error is that of the first.
async fn read_either_copy<D: Device>(disks: &Disks<D>, part: &'static str, link: Link) -> Result<Directory, OpenError> {
    let [first, second] = link.copies;
    let error = match read_directory(disks, part, first, link.checksum).await {
        Ok(directory) => return Ok(directory),
        Err(error) => error,
    };
    let Ok(directory) = read_directory(disks, part, second, link.checksum).await else {
        return Err(error);
    };
    let device = disks.name(first.device());
    log::warn!("a block of the {part}'s directory on bdev {device:?} is damaged; using its copy");
    Ok(directory)
}

async fn read_directory<D: Device>(
    disks: &Disks<D>,
    part: &'static str,
    address: Address,
    expected_checksum: u32,
) -> Result<Directory, OpenError> {
    let buffer = disks.read(Extent::block(address), ()).await?;
    let block = &buffer[..BLOCK_BYTES];
    let decoded = if checksum(block) == expected_checksum {
        Directory::decode(block)
    } else {
        Err(Malformed("its directory fails its checksum"))
    };
    decoded.map_err(|Malformed(cause)| OpenError::Damaged {
        part,
        device: disks.name(address.device()),
        offset: address.byte_offset(),
        cause,
    })
}

/// Reads the frames in their order, and gives their records to the recovery.
pub(super) async fn load_frames<D: Device>(
    disks: &Disks<D>,
    part: &'static str,
    frames: &[Frame],
    recovery: &mut Recovery<impl RecordSink>,
) -> Result<(), OpenError> {
    let reads = stream::iter(frames).map(async |frame| (frame, disks.read(frame.extent, ()).await));
    let mut reads = pin!(reads.buffered(READS_IN_FLIGHT));
    // A salvage may have lost the frames before the first.
    let mut records = RecordStream {
        pending: Vec::new(),
        is_after_gap: frames.first().is_some_and(|first| first.first_record > 0),
    };
    while let Some((frame, read)) = reads.next().await {
        let address = frame.extent.start;
        let is_intact = match read {
            Ok(buffer) => {
                let contents = &buffer[..frame.bytes as usize];
                let is_intact = checksum(contents) == frame.checksum;
                if is_intact {
                    records.push_frame(contents, frame.first_record as usize);
                } else {
                    recovery.report_damage(disks, part, address, "a frame fails its checksum")?;
                }
                is_intact
            }
            Err(error) => {
                recovery.tolerate(error.into())?;
                false
            }
        };
        // Checksumming and copying a frame is a slice of its own.
        yield_now().await;

        if is_intact {
            let whole_bytes = records.whole_bytes();
            recovery
                .apply(disks, part, address, &records.pending[..whole_bytes])
                .await?;
            records.pending.drain(..whole_bytes);
        } else {
            records.note_gap();
            recovery.sink.note_gap();
        }
    }
    if let Some(last) = frames.last()
        && !records.pending.is_empty()
    {
        recovery.report_damage(disks, part, last.extent.start, "its last record ends early")?;
    }
    Ok(())
}

/// Puts the stream of records together again from its frames.
struct RecordStream {
    /// The bytes that have not been applied. They start with a record, and may end in the middle of one.
    pending: Vec<u8>,
    /// Whether a frame has been lost, and no record has started since.
    is_after_gap: bool,
}

impl RecordStream {
    /// Appends a frame. After a gap, the rest of the record that was cut is left out.
    fn push_frame(&mut self, contents: &[u8], first_record: usize) {
        if !self.is_after_gap {
            self.pending.extend_from_slice(contents);
        } else if first_record < contents.len() {
            self.pending.extend_from_slice(&contents[first_record..]);
            self.is_after_gap = false;
        }
    }

    fn note_gap(&mut self) {
        self.pending.clear();
        self.is_after_gap = true;
    }

    /// How many of the pending bytes are whole records.
    fn whole_bytes(&self) -> usize {
        let mut end = 0;
        while let Some(size) = Record::size(&self.pending[end..])
            && end + size <= self.pending.len()
        {
            end += size;
        }
        end
    }
}
