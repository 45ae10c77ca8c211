//! The task that writes checkpoints, beside the committer. A checkpoint lets the log before it be used again.
//!
//! Invariants:
//! - At most one checkpoint runs at a time.
//! - The stored checkpoint keeps its extents until both copies of the superblock name its successor.
//! - A checkpoint ends only when it has let go of its index and of the extents that are no longer needed, so whoever
//!   has waited for it finds that space free.

use std::rc::Rc;

use futures_channel::{mpsc, oneshot};
use futures_util::{FutureExt, StreamExt};
use kantele_runtime::Device;

use super::device_set::DeviceSet;
use super::owner_state::OwnerState;
use super::queue::CheckpointEnd;
use super::store_state::StoreState;
use crate::disks::{Barrier, unmap};
use crate::error::Error;
use crate::format::LogPosition;
use crate::index::Index;
use crate::metadata::{Checkpoint, Journal};
use crate::slice::{Slice, Work};

/// The extents that go back to the free space under one hold of its lock.
const EXTENTS_PER_RELEASE: usize = 32;

/// A checkpoint that is to be written.
struct Job {
    index: Index,
    /// The first batch that the index does not include.
    log_start: LogPosition,
    /// Dropping this tells those who wait that the checkpoint has ended.
    end: oneshot::Sender<()>,
}

/// The committer's handle on the checkpointer. Dropping it makes the checkpointer end.
pub struct CheckpointStarter {
    jobs: mpsc::UnboundedSender<Job>,
    /// The end of the last checkpoint that was started.
    last: Option<CheckpointEnd>,
}

impl CheckpointStarter {
    /// The end of the checkpoint that is running, if one is.
    pub fn running(&self) -> Option<CheckpointEnd> {
        let end = self.last.as_ref()?;
        let has_ended = end.clone().now_or_never().is_some();
        if has_ended { None } else { Some(end.clone()) }
    }

    /// Starts a checkpoint of the published index. In a store that refuses writes, that checkpoint ends at once.
    pub fn start<D>(&mut self, store: &StoreState<D>, journal: &mut Journal) -> CheckpointEnd {
        assert!(self.running().is_none());
        let (sender, receiver) = oneshot::channel();
        if store.health.is_writable() {
            let index = store.published();
            store.space.begin_checkpoint(index.checkpoint_bytes());
            let job = Job {
                index,
                log_start: journal.begin_checkpoint(),
                end: sender,
            };
            let sent = self.jobs.unbounded_send(job);
            sent.expect("checkpoints are written for as long as commits are");
        }
        let end = receiver.shared();
        self.last = Some(end.clone());
        end
    }
}

pub struct Checkpointer<D: Device> {
    owner: Rc<OwnerState<D>>,
    jobs: mpsc::UnboundedReceiver<Job>,
    /// The checkpoint that the superblock names.
    stored: Checkpoint,
}

impl<D: Device> Checkpointer<D> {
    pub fn new(owner: Rc<OwnerState<D>>, stored: Checkpoint) -> (Self, CheckpointStarter) {
        let (sender, jobs) = mpsc::unbounded();
        let starter = CheckpointStarter {
            jobs: sender,
            last: None,
        };
        (Self { owner, jobs, stored }, starter)
    }

    /// Writes checkpoints until the starter is dropped.
    pub async fn serve(mut self) {
        while let Some(job) = self.jobs.next().await {
            let mut index = job.index;
            let outcome = self.replace_stored(&mut index, job.log_start).await;
            let store = &self.owner.store;
            // After a failure, entries are left that may have been deleted since.
            index.drop_in_slices(&store.space).await;
            store.space.litter.sweep(&mut Slice::default()).await;

            // Any other failure has halted the store.
            let full_host = outcome.err().filter(|cause| matches!(cause, Error::HostFull { .. }));
            store.health.end_checkpoint(full_host);
            store.space.end_checkpoint(self.stored.blocks());
            drop(job.end);
        }
    }

    /// Writes a checkpoint and makes it the stored one. The index is taken apart as it is written.
    async fn replace_stored(&mut self, index: &mut Index, log_start: LogPosition) -> Result<(), Error> {
        let store = &self.owner.store;
        let disks = &self.owner.disks;
        unmap::all_if_host_is_full(disks, &store.space).await;

        let mut checkpoint = Checkpoint::default();
        let entries = std::iter::from_fn(|| index.pop_first());
        match checkpoint.write(disks, &store.space, entries).await {
            Ok(()) => {}
            // Nothing points to the new checkpoint yet, and the log still has everything. So the store can go on.
            Err(cause) if cause.is_host_full() => {
                store.health.note_failure(&cause);
                self.release(checkpoint).await;
                return Err(cause);
            }
            Err(cause) => return Err(store.health.halt(cause)),
        }

        self.adopt(&checkpoint, log_start).await?;
        let replaced = std::mem::replace(&mut self.stored, checkpoint);
        self.release(replaced).await;
        Ok(())
    }

    /// Makes a checkpoint that has been written the one that mounts start from. A failure halts the store.
    async fn adopt(&self, checkpoint: &Checkpoint, log_start: LogPosition) -> Result<(), Error> {
        let mut devices = DeviceSet::default();
        devices.add_devices_of(checkpoint.extents.iter().copied());
        if let Err(cause) = self.owner.disks.flush(Barrier::Checkpoint, devices.iter()).await {
            return Err(self.owner.store.health.halt(cause));
        }
        let update = self.owner.update_superblock(|superblock| {
            assert!(log_start.sequence >= superblock.log_start.sequence);
            superblock.checkpoint = checkpoint.root;
            superblock.log_start = log_start;
        });
        update.await?;
        Ok(())
    }

    /// Frees the extents of a checkpoint that no superblock names.
    async fn release(&self, checkpoint: Checkpoint) {
        let mut slice = Slice::default();
        for extents in checkpoint.extents.chunks(EXTENTS_PER_RELEASE) {
            self.owner.store.space.release_checkpoint(extents);
            slice.spend(Work::EXTENT.times(extents.len())).await;
        }
    }
}
