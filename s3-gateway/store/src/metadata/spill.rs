//! A spill: records of the log that have been moved out of its ring into free space, with no padding between batches.
//!
//! Emptying the ring so costs what the records do, where a checkpoint costs what the whole index does. A spill has a
//! checkpoint's frames and directory, but lists its frames from last to first, and its directory runs on into that of
//! the spill before it. So all spills are one chain, which is read backwards.

use kantele_runtime::Device;

use super::backlog::Stretch;
use super::checkpoint::Checkpoint;
use super::checkpoint_load::load_frames;
use super::checkpoint_write::FrameWriter;
use super::recovery::{RecordSink, Recovery};
use crate::disks::Disks;
use crate::error::{Error, OpenError};
use crate::format::{Link, LogPosition, SpillChain, Superblock};
use crate::space::Space;

/// How errors name the spills.
const PART: &str = "spilled log";

/// One spill or, after a mount, all that the mount has found.
pub struct Spill {
    pub stream: Checkpoint,
    /// The batch behind its last.
    pub end: LogPosition,
    /// The size of its records.
    pub bytes: u64,
}

impl Spill {
    /// A spill of this stretch that has not been written yet.
    pub fn of(stretch: &Stretch) -> Self {
        Self {
            stream: Checkpoint::default(),
            end: stretch.end,
            bytes: stretch.bytes as u64,
        }
    }

    /// Writes the stretch behind the spill whose directory starts at `previous`. It does not flush.
    pub async fn write<D: Device>(
        &mut self,
        disks: &Disks<D>,
        space: &Space,
        stretch: Stretch,
        previous: Option<Link>,
    ) -> Result<(), Error> {
        let mut writer = FrameWriter::new(disks, space, &mut self.stream);
        for chunk in stretch.chunks {
            writer.push_bytes(&chunk).await?;
        }
        let mut frames = writer.finish_frames().await?;
        frames.reverse();
        writer.write_directory(&frames, previous).await
    }

    /// Gives the records of the spills that a superblock names to the recovery.
    pub async fn load<D: Device>(
        disks: &Disks<D>,
        superblock: &Superblock,
        recovery: &mut Recovery<impl RecordSink>,
    ) -> Result<Option<Self>, OpenError> {
        let Some(chain) = superblock.spills else {
            return Ok(None);
        };
        recovery.sink.note_part(format_args!("{PART}"));
        let mut stream = Checkpoint::at(Some(chain.newest));
        let length = Some(chain.directory_blocks);
        let mut frames = stream.load_directory(disks, PART, length, recovery).await?;
        frames.reverse();
        load_frames(disks, PART, &frames, recovery).await?;
        Ok(Some(Self {
            stream,
            end: superblock.log_start,
            bytes: frames.iter().map(|frame| u64::from(frame.bytes)).sum(),
        }))
    }
}

/// The spills that a superblock names, the oldest first.
pub struct Spills(pub Vec<Spill>);

impl Spills {
    /// Adds the newest spill. One without records lies nowhere, and is left out.
    pub fn push(&mut self, spill: Spill) {
        if spill.stream.root.is_some() {
            self.0.push(spill);
        }
    }

    /// Takes out the spills that a checkpoint replaces, if `log_start` is the first batch that it does not include.
    pub fn take_up_to(&mut self, log_start: LogPosition) -> Vec<Spill> {
        let count = self.0.partition_point(|spill| spill.end.sequence <= log_start.sequence);
        self.0.drain(..count).collect()
    }

    pub fn chain(&self) -> Option<SpillChain> {
        Some(SpillChain {
            newest: self.0.last()?.stream.root?,
            directory_blocks: self.0.iter().map(|spill| spill.stream.directory_blocks).sum(),
        })
    }
}
