//! The task that writes checkpoints, beside the committer. A checkpoint replaces the log before it, with its spills.
//!
//! Invariants:
//! - At most one checkpoint runs at a time.
//! - The stored checkpoint and the spills keep their extents until both copies of the superblock name their successor.
//! - A checkpoint ends only when it has let go of its index and of the extents that are no longer needed, so whoever
//!   has waited for it finds that space free.

use std::rc::Rc;

use futures_util::StreamExt;
use kantele_runtime::Device;

use super::jobs::Jobs;
use super::owner_state::OwnerState;
use crate::disks::{Barrier, unmap};
use crate::error::Error;
use crate::format::LogPosition;
use crate::index::{Index, Leaves, drop_leaves_in_slices};
use crate::metadata::{Checkpoint, FrameWriter};
use crate::slice::Slice;

/// A checkpoint that is to be written.
pub struct CheckpointJob {
    pub index: Index,
    /// The first batch that the index does not include.
    pub log_start: LogPosition,
}

pub struct Checkpointer<D: Device> {
    pub owner: Rc<OwnerState<D>>,
    pub jobs: Jobs<CheckpointJob>,
    /// The checkpoint that the superblock names.
    pub stored: Checkpoint,
}

impl<D: Device> Checkpointer<D> {
    /// Writes checkpoints until their starter is dropped.
    pub async fn serve(mut self) {
        while let Some((job, end)) = self.jobs.next().await {
            let mut leaves = job.index.into_leaves();
            let outcome = self.replace_stored(&mut leaves, job.log_start).await;
            let store = &self.owner.store;
            // After a failure, entries are left that may have been deleted since.
            drop_leaves_in_slices(leaves, &store.space).await;
            store.space.litter.sweep(&mut Slice::default()).await;

            // Any other failure has halted the store.
            let full_host = outcome.err().filter(|cause| matches!(cause, Error::HostFull { .. }));
            store.health.end_checkpoint(full_host);
            store.space.end_checkpoint(self.stored.blocks());
            drop(end);
        }
    }

    /// Writes a checkpoint and makes it the stored one. The index is taken apart as it is written.
    async fn replace_stored(&mut self, leaves: &mut Leaves, log_start: LogPosition) -> Result<(), Error> {
        let owner = &self.owner;
        unmap::all_if_host_is_full(&owner.disks, &owner.store.space).await;

        let mut checkpoint = Checkpoint::default();
        if let Err(cause) = self.write(&mut checkpoint, leaves).await {
            return Err(owner.give_up(checkpoint, cause).await);
        }
        owner.flush_stream(Barrier::Checkpoint, &checkpoint).await?;

        let mut replaced_spills = Vec::new();
        let adoption = owner.update_superblock(|superblock| {
            superblock.checkpoint = checkpoint.root;
            // Spills may have overtaken the checkpoint.
            if log_start.sequence > superblock.log_start.sequence {
                superblock.log_start = log_start;
            }
            let mut spills = owner.spills.borrow_mut();
            replaced_spills = spills.take_up_to(log_start);
            superblock.spills = spills.chain();
        });
        adoption.await?;

        owner.release(std::mem::replace(&mut self.stored, checkpoint)).await;
        for spill in replaced_spills {
            owner.release_spill(spill).await;
        }
        Ok(())
    }

    async fn write(&self, checkpoint: &mut Checkpoint, leaves: &mut Leaves) -> Result<(), Error> {
        let mut writer = FrameWriter::new(&self.owner.disks, &self.owner.store.space, checkpoint);
        for leaf in leaves {
            let contents = leaf.iter().map(|entry| entry.content().bytes());
            // This has the processor fetch the contents side by side.
            std::hint::black_box(contents.fold(0, u64::wrapping_add));
            for entry in leaf.iter() {
                writer.push_entry(entry.head(), entry.content()).await?;
            }
        }
        let frames = writer.finish_frames().await?;
        writer.write_directory(&frames, None).await
    }
}
