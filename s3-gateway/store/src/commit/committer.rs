//! The one task that commits. It takes whatever changes are waiting as a group, and then:
//!
//! 1. has the stager decide each change, and apply its records to the committer's own copy of the index;
//! 2. flushes the devices with the group's data, unless the group before it has done that;
//! 3. appends the records to the log as one batch, and flushes that together with the data of the next group;
//! 4. publishes the index, and frees what the group has overwritten or deleted, or leaves that to the sweeper;
//! 5. answers the callers.
//!
//! So while changes keep coming, a group waits for one flush and not for two.
//!
//! Invariants:
//! - A batch is written only after a flush that began when all its data had been written.
//! - Readers see all of a group or none of it, however many slices it takes.
//! - The published index pins what a group removes until the group is durable, so no extent is reused before that.

use std::rc::Rc;

use futures_channel::mpsc::UnboundedReceiver;
use kantele_runtime::{Device, yield_now};

use super::change::Change;
use super::group::{GROUP_COMMITS_MAX, Group};
use super::inbox::Inbox;
use super::log_keeper::LogKeeper;
use super::owner_state::OwnerState;
use super::queue::{Answer, CommitterRequest, Outcomes, Submission};
use super::stager::{NotStaged, Stager};
use crate::error::Error;
use crate::slice::Work;

pub struct Committer<D: Device> {
    owner: Rc<OwnerState<D>>,
    inbox: Inbox,
    log: LogKeeper<D>,
    stager: Stager<D>,
}

impl<D: Device> Committer<D> {
    pub fn new(inbox: UnboundedReceiver<CommitterRequest>, log: LogKeeper<D>) -> Self {
        Self {
            owner: log.owner.clone(),
            stager: Stager::new(log.owner.clone()),
            inbox: Inbox::new(inbox),
            log,
        }
    }

    /// Serves requests until the queue is closed and empty.
    pub async fn serve(&mut self) {
        self.stager.log_shortage = self.log.top_up_reserve().await.err();
        self.log.seal().await;
        while let Some(request) = self.next_request().await {
            match request {
                CommitterRequest::Commit(submission) => self.commit_group(submission).await,
                CommitterRequest::Checkpoint(reply) => {
                    // The caller may have given up.
                    let _ = reply.send(self.log.start_checkpoint());
                }
            }
            yield_now().await;
        }
    }

    /// Waits for a request, and meanwhile brings caches down to their quotas.
    async fn next_request(&mut self) -> Option<CommitterRequest> {
        while self.stager.is_trimming && self.inbox.is_idle() {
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

    /// Commits a submission together with those that wait behind it, up to a request of another kind.
    async fn commit_group(&mut self, first: Submission) {
        let mut group = self.begin_group().await;
        self.inbox.take_ahead();
        let work = self.prepare_index(&first);
        group.slice.spend(work).await;
        // Data that came too late for the last flush would cost this group one more, and can share the log's instead.
        let flushes_data = !first.unflushed.is_empty();
        let may_join = |submission: &Submission| flushes_data || submission.unflushed.is_empty();
        self.stage_submission(&mut group, first).await;
        while !group.is_full()
            && let Some(submission) = self.inbox.next_submission(may_join)
        {
            self.stage_submission(&mut group, submission).await;
        }
        // The callers have been told.
        let _ = self.end_group(group).await;
    }

    /// Searches for the keys of a whole group together, since each search by itself would mostly wait for memory.
    fn prepare_index(&mut self, first: &Submission) -> Work {
        let others = self.inbox.submissions().flat_map(|submission| &submission.changes);
        let changes = first.changes.iter().chain(others).take(GROUP_COMMITS_MAX);
        let keys: Vec<&[u8]> = changes.filter_map(|queued| queued.change.frequent_key()).collect();
        self.stager.index.prepare_for(&keys)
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

    /// Stages a caller's changes in their order, until the group is full or one of them lacks space. The others get
    /// no outcome, so a long list takes turns with other callers' changes.
    async fn stage_submission(&mut self, group: &mut Group, submission: Submission) {
        let mut answer = Answer {
            outcomes: Outcomes::new(),
            changes: submission.changes,
            shortage: None,
        };
        for queued in &mut answer.changes {
            if group.is_full() {
                break;
            }
            let staged = if answer.outcomes.is_empty() {
                self.stage_across_groups(group, &mut queued.change).await
            } else {
                self.stager.stage(group, &mut queued.change).await
            };
            group.changes_decided += 1;
            group.slice.spend(Work::CHANGE).await;
            match staged {
                Ok(()) => answer.outcomes.push(Ok(())),
                Err(NotStaged::Refused(error)) => answer.outcomes.push(Err(error)),
                Err(NotStaged::GroupFull) => break,
                Err(NotStaged::Short(shortage)) => {
                    answer.shortage = Some(shortage);
                    break;
                }
            }
            queued.change.shed_bulk();
        }
        group.devices_with_data.add_all(submission.unflushed);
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
        let next_data = || self.inbox.hand_over_flushes();
        let outcome = self
            .log
            .append(&mut group.batch, group.devices_with_data, next_data)
            .await;
        let store = &self.owner.store;
        let index = &mut self.stager.index;
        if outcome.is_ok() {
            // The group is durable, so its replaced extents may be freed once readers finish.
            drop(store.published.publish(index.clone()));
        }
        index.settle(&store.space.litter, &mut group.slice).await;
        if outcome.is_err() {
            *index = store.published.index();
        }
        store.space.shrink_index(index.checkpoint_bytes());
        store.space.set_evictable(index.ledger().cached().as_evictable());
        outcome
    }
}
