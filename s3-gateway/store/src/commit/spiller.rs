//! The task that moves records out of the log's ring, beside the committer and the checkpointer. So no commit has to
//! wait for a checkpoint, however long that takes.
//!
//! Invariants:
//! - At most one spill is written at a time, and it starts at the superblock's `log_start`.
//! - The ring's blocks are used again only when both copies of the superblock name the spill that has their records.

use std::rc::Rc;

use futures_util::StreamExt;
use kantele_runtime::Device;

use super::jobs::Jobs;
use super::owner_state::OwnerState;
use crate::disks::Barrier;
use crate::error::Error;
use crate::format::Features;
use crate::metadata::{Spill, Stretch};

/// A spill that is to be written.
pub struct SpillJob {
    pub stretch: Stretch,
    /// The room that has been taken for it.
    pub reserved_blocks: u64,
}

pub struct Spiller<D: Device> {
    pub owner: Rc<OwnerState<D>>,
    pub jobs: Jobs<SpillJob>,
}

impl<D: Device> Spiller<D> {
    /// Writes spills until their starter is dropped.
    pub async fn serve(mut self) {
        while let Some((job, end)) = self.jobs.next().await {
            // A failure has halted the store, or else the host is full and the ring waits for a checkpoint.
            let kept_blocks = self.spill(job.stretch).await.unwrap_or(0);
            self.owner
                .store
                .space
                .unreserve_spills(job.reserved_blocks - kept_blocks);
            drop(end);
        }
    }

    /// Returns the blocks that the spill keeps.
    async fn spill(&self, stretch: Stretch) -> Result<u64, Error> {
        let owner = &self.owner;
        owner.require_features(Features::SPILLS).await?;
        let mut spill = Spill::of(&stretch);
        let previous = owner.spills.borrow().chain().map(|chain| chain.newest);
        if let Err(cause) = spill.write(&owner.disks, &owner.store.space, stretch, previous).await {
            return Err(owner.give_up(spill.stream, cause).await);
        }
        owner.flush_stream(Barrier::Spill, &spill.stream).await?;

        let blocks = spill.stream.blocks();
        let mut unadopted = Some(spill);
        let adoption = owner.update_superblock(|superblock| {
            // A checkpoint may have taken the records over meanwhile.
            if let Some(spill) = unadopted.take_if(|spill| spill.end.sequence > superblock.log_start.sequence) {
                superblock.log_start = spill.end;
                let mut spills = owner.spills.borrow_mut();
                spills.push(spill);
                superblock.spills = spills.chain();
            }
        });
        adoption.await?;
        match unadopted {
            None => Ok(blocks),
            Some(needless) => {
                owner.release(needless.stream).await;
                Ok(0)
            }
        }
    }
}
