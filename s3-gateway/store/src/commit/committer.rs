//! The one task that commits. It takes whatever changes are waiting as a group, and then:
//!
//! 1. has the stager decide each change, and apply its records to the committer's own copy of the index;
//! 2. flushes the devices with the group's data;
//! 3. appends the records to the log as one batch, and flushes that;
//! 4. publishes the index, which frees what the group has overwritten or deleted, or leaves that to the sweeper;
//! 5. answers the callers.
//!
//! Invariants:
//! - Readers see all of a group or none of it, however many slices it takes.
//! - The published index pins what a group removes until the group is durable, so no extent is reused before that.

use std::rc::Rc;

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::StreamExt;
use kantele_runtime::{Device, yield_now};

use super::change::Change;
use super::group::Group;
use super::log_keeper::LogKeeper;
use super::owner_state::OwnerState;
use super::queue::{Answer, CommitterRequest, Submission};
use super::stager::{NotStaged, Stager};
use crate::error::Error;
use crate::index::Retirement;
use crate::slice::Work;

pub struct Committer<D: Device> {
    owner: Rc<OwnerState<D>>,
    inbox: UnboundedReceiver<CommitterRequest>,
    log: LogKeeper<D>,
    stager: Stager<D>,
    retirement: Retirement,
}

impl<D: Device> Committer<D> {
    pub fn new(inbox: UnboundedReceiver<CommitterRequest>, log: LogKeeper<D>) -> Self {
        Self {
            owner: log.owner.clone(),
            stager: Stager::new(log.owner.clone()),
            inbox,
            log,
            retirement: Retirement::default(),
        }
    }

    /// Serves requests until the queue is closed and empty.
    pub async fn serve(&mut self) {
        self.stager.log_shortage = self.log.top_up_reserve().await.err();
        self.log.seal().await;
        let mut next = self.next_request().await;
        while let Some(request) = next.take() {
            match request {
                CommitterRequest::Commit(submission) => next = self.commit_group(submission).await,
                CommitterRequest::Checkpoint(reply) => {
                    // The caller may have given up.
                    let _ = reply.send(self.log.start_checkpoint());
                }
            }
            yield_now().await;
            if next.is_none() {
                next = self.next_request().await;
            }
        }
    }

    /// Waits for a request, and meanwhile brings caches down to their quotas.
    async fn next_request(&mut self) -> Option<CommitterRequest> {
        while self.stager.is_trimming {
            match self.inbox.try_recv() {
                Ok(request) => return Some(request),
                Err(error) if error.is_closed() => return None,
                Err(_) => {}
            }
            let group = self.begin_group().await;
            if self.end_group(group).await.is_err() {
                self.stager.is_trimming = false;
            }
            yield_now().await;
        }
        self.inbox.next().await
    }

    /// Leaves the disk as a clean close does, and refuses all further writes.
    pub async fn close(self) {
        self.log.close().await;
    }

    /// Commits a submission together with those that wait behind it. If a request of another kind ends the group,
    /// that request is returned, to be served next.
    async fn commit_group(&mut self, first: Submission) -> Option<CommitterRequest> {
        let mut group = self.begin_group().await;
        self.stage_submission(&mut group, first).await;
        let mut other_request = None;
        while other_request.is_none() && !group.is_full() {
            match self.inbox.try_recv() {
                Ok(CommitterRequest::Commit(submission)) => self.stage_submission(&mut group, submission).await,
                Ok(request) => other_request = Some(request),
                Err(_) => break,
            }
        }
        // The callers have been told.
        let _ = self.end_group(group).await;
        other_request
    }

    async fn begin_group(&mut self) -> Group {
        self.stager.log_shortage = self.log.top_up_reserve().await.err();
        self.empty_group()
    }

    fn empty_group(&self) -> Group {
        Group::new(self.log.journal.payload_bytes_max(), self.owner.store.use_clock.now())
    }

    async fn end_group(&mut self, mut group: Group) -> Result<(), Error> {
        self.stager
            .evict_ahead(&mut group, self.log.is_checkpoint_running())
            .await;
        let outcome = self.make_durable(&mut group).await;
        group.send_answers(outcome.clone());
        self.log.look_after(self.stager.index.checkpoint_bytes());
        outcome
    }

    /// Stages a caller's changes in their order, until the group is full or one of them lacks space. The others are
    /// handed back, so a long list takes turns with other callers' changes.
    async fn stage_submission(&mut self, group: &mut Group, submission: Submission) {
        let mut answer = Answer::default();
        for mut queued in submission.changes {
            if group.is_full() || answer.shortage.is_some() {
                answer.handed_back.push(queued);
                continue;
            }
            let staged = if answer.outcomes.is_empty() {
                self.stage_across_groups(group, &mut queued.change).await
            } else {
                self.stager.stage(group, &mut queued.change).await
            };
            match staged {
                Ok(()) => answer.outcomes.push(Ok(())),
                Err(NotStaged::Refused(error)) => answer.outcomes.push(Err(error)),
                Err(NotStaged::GroupFull) => answer.handed_back.push(queued),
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

    /// Stages a change, and commits as many groups as its evictions fill. If it went back to the queue instead, the
    /// changes behind it could take the room that it has made, for ever.
    async fn stage_across_groups(&mut self, group: &mut Group, change: &mut Change) -> Result<(), NotStaged> {
        loop {
            match self.stager.stage(group, change).await {
                Err(NotStaged::GroupFull) => {}
                outcome => return outcome,
            }
            let full = std::mem::replace(group, self.empty_group());
            self.end_group(full).await?;
            *group = self.begin_group().await;
        }
    }

    /// Writes a group to the log and publishes it. If that fails, the committer's index goes back to the published one.
    async fn make_durable(&mut self, group: &mut Group) -> Result<(), Error> {
        if group.batch.payload_bytes() == 0 {
            return Ok(());
        }
        let outcome = self.log.append(&mut group.batch, group.devices_with_data).await;
        let store = &self.owner.store;
        let index = &mut self.stager.index;
        let trail = std::mem::take(&mut group.trail);
        if outcome.is_ok() {
            let replaced = store.publish(index.clone());
            // The group is durable, so its replaced extents may be freed once readers finish.
            self.retirement.retire(replaced, trail, &store.space.litter);
        } else {
            *index = store.published();
            trail.drop_newest_first().await;
        }
        store.space.shrink_index(index.checkpoint_bytes());
        store.space.set_evictable(index.ledger().cached().as_evictable());
        outcome
    }
}
