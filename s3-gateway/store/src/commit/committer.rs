//! The one task that commits. It takes whatever changes are waiting as a group, and then:
//!
//! 1. decides each change, and applies its records to the committer's own copy of the index;
//! 2. flushes the devices with the group's data;
//! 3. appends the records to the log as one batch, and flushes that;
//! 4. publishes the index, which frees what the group has overwritten or deleted, or leaves that to the sweeper;
//! 5. answers the callers.
//!
//! Invariants:
//! - Between groups, the committer's index is the published one. Within a group it is ahead by that group's changes.
//! - Readers see all of a group or none of it, however many slices it takes.
//! - The published index pins what a group removes until the group is durable, so no extent is reused before that.
//! - A checkpoint begins only while no batch is in flight, so its index is that of the log's end.

use std::rc::Rc;

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::StreamExt;
use kantele_runtime::{Device, yield_now};

use super::change::Change;
use super::checkpointer::CheckpointStarter;
use super::decide::{Records, decide};
use super::device_set::DeviceSet;
use super::group::Group;
use super::owner_state::OwnerState;
use super::queue::{Answer, CheckpointEnd, CheckpointUnderWay, CommitterRequest, Submission};
use crate::disks::{Barrier, unmap};
use crate::error::{Error, require_within};
use crate::index::{Index, Retirement};
use crate::metadata::{Batch, Journal};
use crate::slice::{Slice, Work};
use crate::space::Shortage;

/// Replaying a record costs several times as much as loading it from a checkpoint. To keep restarts quick, the log
/// may grow to this fraction of the index, or to `REPLAY_BYTES_FLOOR`, before a checkpoint is due.
const REPLAY_FRACTION: u64 = 16;
const REPLAY_BYTES_FLOOR: u64 = 4 << 20;

/// Why a change has not joined a group.
enum NotStaged {
    /// The change has failed for good.
    Refused(Error),
    /// The store lacks space. The change's caller can wait for that, and the committer must not.
    Short(Shortage),
}

impl From<Error> for NotStaged {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

pub struct Committer<D: Device> {
    owner: Rc<OwnerState<D>>,
    inbox: UnboundedReceiver<CommitterRequest>,
    journal: Journal,
    /// The published index, with the changes of the group that is on its way to the disk.
    index: Index,
    retirement: Retirement,
    checkpoints: CheckpointStarter,
    /// Why the log's reserve on the host could not be topped up. What is left of the reserve is for deletes.
    log_shortage: Option<Error>,
}

impl<D: Device> Committer<D> {
    pub fn new(
        owner: Rc<OwnerState<D>>,
        inbox: UnboundedReceiver<CommitterRequest>,
        journal: Journal,
        checkpoints: CheckpointStarter,
    ) -> Self {
        Self {
            index: owner.store.published(),
            owner,
            inbox,
            journal,
            retirement: Retirement::default(),
            checkpoints,
            log_shortage: None,
        }
    }

    /// Serves requests until the queue is closed and empty.
    pub async fn serve(&mut self) {
        self.top_up_log().await;
        self.seal_log().await;
        let mut next = self.inbox.next().await;
        while let Some(request) = next.take() {
            match request {
                CommitterRequest::Commit(submission) => next = self.commit_group(submission).await,
                CommitterRequest::Checkpoint(reply) => {
                    let was_running = self.checkpoints.running().is_some();
                    let end = self.start_checkpoint();
                    // The caller may have given up.
                    let _ = reply.send(CheckpointUnderWay { end, was_running });
                }
            }
            yield_now().await;
            if next.is_none() {
                next = self.inbox.next().await;
            }
        }
    }

    /// Leaves the disk as a clean close does, and refuses all further writes.
    pub async fn close(mut self) {
        self.seal_log().await;
        let store = &self.owner.store;
        // Litter is not in the free space yet, and would pass for space that is in use and needs no unmapping.
        store.space.litter.sweep(&mut Slice::default()).await;
        let note_end = self.owner.update_superblock(|superblock| {
            superblock.log_reached = self.journal.reached();
            superblock.is_trimmed = store.space.is_trimmed() && self.checkpoints.running().is_none();
        });
        // A failure is logged where it halts the store.
        let _ = note_end.await;
        // This also makes a running checkpoint give up.
        store.health.refuse(Error::Closed);
    }

    /// Commits a submission together with those that wait behind it. If a request of another kind ends the group,
    /// that request is returned, to be served next.
    async fn commit_group(&mut self, first: Submission) -> Option<CommitterRequest> {
        self.top_up_log().await;
        let mut group = Group::new(self.journal.payload_bytes_max());
        self.stage_submission(&mut group, first).await;
        let mut other_request = None;
        while other_request.is_none() && !group.is_full() {
            match self.inbox.try_recv() {
                Ok(CommitterRequest::Commit(submission)) => self.stage_submission(&mut group, submission).await,
                Ok(request) => other_request = Some(request),
                Err(_) => break,
            }
        }

        let outcome = self.make_durable(&mut group).await;
        group.send_answers(outcome);
        if self.is_checkpoint_due() {
            // Nobody waits for this checkpoint.
            let _end = self.start_checkpoint();
        }
        other_request
    }

    /// Stages a caller's changes in their order, until the group is full or one of them lacks space. The others are
    /// handed back, so a long list takes turns with other callers' changes.
    async fn stage_submission(&mut self, group: &mut Group, submission: Submission) {
        let mut answer = Answer::default();
        for queued in submission.changes {
            if group.is_full() || answer.shortage.is_some() {
                answer.handed_back.push(queued);
                continue;
            }
            match self.stage(group, &queued.change).await {
                Ok(()) => answer.outcomes.push(Ok(())),
                Err(NotStaged::Refused(error)) => answer.outcomes.push(Err(error)),
                Err(NotStaged::Short(shortage)) => {
                    answer.shortage = Some(shortage);
                    answer.handed_back.push(queued);
                }
            }
            group.changes_decided += 1;
            group.slice.spend(Work::CHANGE).await;
        }
        group.hold_answer(submission.reply, answer);
    }

    /// Adds a change to the group's batch and to the committer's index, or to neither.
    async fn stage(&mut self, group: &mut Group, change: &Change) -> Result<(), NotStaged> {
        let store = &self.owner.store;
        store.health.require_writable()?;
        let content = change.written_content();
        // Content from before the store was opened again lies in extents that are free now.
        if content.is_some_and(|content| !content.belongs_to(&store.space)) {
            return Err(Error::Closed.into());
        }
        let records = decide(&self.index, change).await?;

        let bytes_before = group.batch.payload_bytes();
        for record in &records {
            group.batch.push(record);
        }
        let change_bytes = group.batch.payload_bytes() - bytes_before;
        group.slice.spend(Work::bytes(change_bytes)).await;
        if let Err(reason) = self.admit(&records, change_bytes, group.change_bytes_max) {
            group.batch.truncate(bytes_before);
            return Err(reason);
        }

        // Nothing fails from here on.
        if let Some(content) = content {
            group.devices_with_data.add_devices_of(content.extents());
        }
        for record in records {
            let applied = self.index.apply(record, &mut group.slice, Some(&mut group.trail)).await;
            applied.expect("the records were decided against this index");
        }
        Ok(())
    }

    /// Checks a change's records against the limits, and takes the space that they need in a checkpoint.
    fn admit(&self, records: &Records, change_bytes: usize, change_bytes_max: usize) -> Result<(), NotStaged> {
        let checkpoint_growth = self.owner.store.limits.admit(&self.index, records)?;
        require_within("bytes in one commit", change_bytes as u64, change_bytes_max as u64)?;
        if checkpoint_growth == 0 {
            return Ok(());
        }
        if let Some(shortage) = &self.log_shortage {
            return Err(shortage.clone().into());
        }
        let checkpoint_bytes = self.index.checkpoint_bytes() + checkpoint_growth;
        let space = &self.owner.store.space;
        space.grow_index(checkpoint_bytes).map_err(NotStaged::Short)
    }

    /// Writes a group to the log and publishes it. If that fails, the committer's index goes back to the published one.
    async fn make_durable(&mut self, group: &mut Group) -> Result<(), Error> {
        if group.batch.payload_bytes() == 0 {
            return Ok(());
        }
        let outcome = self.append(&mut group.batch, group.devices_with_data).await;
        let store = &self.owner.store;
        let trail = std::mem::take(&mut group.trail);
        if outcome.is_ok() {
            let replaced = store.publish(self.index.clone());
            // The group is durable, so its replaced extents may be freed once readers finish.
            self.retirement.retire(replaced, trail, &store.space.litter);
        } else {
            self.index = store.published();
            trail.drop_newest_first().await;
        }
        store.space.shrink_index(self.index.checkpoint_bytes());
        outcome
    }

    /// Makes the data and then the batch durable. It halts the store if it fails after its first write or flush.
    async fn append(&mut self, batch: &mut Batch, devices_with_data: DeviceSet) -> Result<(), Error> {
        self.wait_for_room_in_log(batch.payload_bytes()).await?;
        let disks = &self.owner.disks;
        self.journal.provision_batch(disks, batch.payload_bytes()).await?;
        let write = async {
            disks.flush(Barrier::Data, devices_with_data.iter()).await?;
            self.journal.append(disks, batch).await?;
            // If this process was paused, a new owner may have missed this batch: acknowledge only under the lease.
            disks.lease.confirm().await
        };
        write.await.map_err(|cause| self.owner.store.health.halt(cause))
    }

    async fn wait_for_room_in_log(&mut self, payload_bytes: usize) -> Result<(), Error> {
        while !self.journal.has_room(self.owner.log_start(), payload_bytes) {
            // Ignore the result: a failed checkpoint is recorded in the health.
            let _ = self.start_checkpoint().await;
            self.owner.store.health.require_writable()?;
            self.owner.store.health.require_last_checkpoint()?;
        }
        Ok(())
    }

    /// Keeps some of the log ahead allocated on the host, so that a full host still has room for deletes.
    async fn top_up_log(&mut self) {
        self.log_shortage = None;
        let store = &self.owner.store;
        if self.journal.has_reserve() || !store.health.is_writable() {
            return;
        }
        unmap::all_if_host_is_full(&self.owner.disks, &store.space).await;
        if let Err(cause) = self.journal.provision_reserve(&self.owner.disks).await {
            store.health.note_failure(&cause);
            self.log_shortage = Some(cause);
        }
    }

    /// Ends the log with an empty batch, so that damage to the last commit cannot pass for a torn write.
    async fn seal_log(&mut self) {
        if self.journal.is_sealed() || !self.owner.store.health.is_writable() {
            return;
        }
        // A failure has halted the store, or else the host is full and the log stays as a crash would leave it.
        let _ = self.append(&mut Batch::default(), DeviceSet::default()).await;
    }

    fn is_checkpoint_due(&self) -> bool {
        let replay_bytes_max = REPLAY_BYTES_FLOOR.max(self.index.checkpoint_bytes() / REPLAY_FRACTION);
        self.journal.bytes_since_checkpoint() > replay_bytes_max
            || self.journal.is_half_full(self.owner.log_start())
            || self.owner.store.health.is_checkpoint_owed()
    }

    /// Starts a checkpoint of the published index, unless one is running. Returns the end of whichever runs.
    fn start_checkpoint(&mut self) -> CheckpointEnd {
        match self.checkpoints.running() {
            Some(end) => end,
            None => self.checkpoints.start(&self.owner.store, &mut self.journal),
        }
    }
}
