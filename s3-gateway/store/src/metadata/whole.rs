//! Reading all of a store's records, in their order.

use kantele_runtime::Device;

use super::checkpoint::Checkpoint;
use super::journal::{Journal, Tail};
use super::recovery::{RecordSink, Recovery};
use super::spill::Spill;
use crate::disks::Disks;
use crate::error::OpenError;
use crate::format::Superblock;

/// Where a store's records lie, as a mount has found them.
pub struct Metadata {
    pub checkpoint: Checkpoint,
    pub spill: Option<Spill>,
    pub journal: Journal,
    /// The last batch of the log.
    pub tail: Option<Tail>,
}

impl Metadata {
    /// Gives the recovery the records of the checkpoint, of the spills and of the ring. A failure closes the disks.
    pub async fn read<D: Device>(
        disks: &Disks<D>,
        superblock: &Superblock,
        recovery: &mut Recovery<impl RecordSink>,
    ) -> Result<Self, OpenError> {
        let read = async {
            let checkpoint = Checkpoint::load(disks, superblock.checkpoint, recovery).await?;
            recovery.is_in_log = true;
            let spill = Spill::load(disks, superblock, recovery).await?;
            let (journal, tail) = Journal::replay(disks, superblock, spill.as_ref(), recovery).await?;
            Ok(Self {
                checkpoint,
                spill,
                journal,
                tail,
            })
        };
        disks.close_on_error(read).await
    }
}
