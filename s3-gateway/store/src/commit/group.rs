//! A group: the changes that share one batch of the log, and so its flushes.
//!
//! Invariants:
//! - The batch holds all the records of each change that was accepted, and no record of any other.
//! - No caller is answered before the batch is durable or has failed. That goes for a refusal too, since a refusal may
//!   rest on an earlier change of the same group.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_channel::oneshot;

use super::device_set::DeviceSet;
use super::queue::Answer;
use crate::error::Error;
use crate::index::CacheState;
use crate::metadata::Batch;
use crate::slice::Slice;
use crate::space::Blocks;

/// The changes in one group. The comparison of a mirror's legs relies on this limit.
pub const GROUP_COMMITS_MAX: usize = 64;
/// The evictions in one group. The simulator's caches are small, and should fill groups too.
const EVICTIONS_MAX: usize = if cfg!(test) { 2 } else { 512 };

pub struct Group {
    pub batch: Batch,
    /// The devices that hold data of the group's changes which may not be durable yet.
    pub devices_with_data: DeviceSet,
    pub slice: Slice,
    /// The changes that have been decided, whether they were accepted or not.
    pub changes_decided: usize,
    /// The size of one change's records. The group is full beyond this size, so one more change always fits its batch.
    pub change_bytes_max: usize,
    /// The moment of use at which the group began.
    pub began: u64,
    /// The room that the group's changes take, on the devices and in checkpoints.
    pub room_taken_bytes: u64,
    /// The room that a checkpoint has been granted for this group's changes so far.
    pub checkpoint_blocks: Blocks,
    /// The cache of each object that the group evicts.
    evictions: Vec<Arc<CacheState>>,
    answers: Vec<(oneshot::Sender<Answer>, Answer)>,
}

impl Group {
    /// An empty group, for a log whose batches can have so many bytes of records.
    pub fn new(payload_bytes_max: usize, began: u64) -> Self {
        Self {
            batch: Batch::default(),
            devices_with_data: DeviceSet::default(),
            slice: Slice::default(),
            changes_decided: 0,
            change_bytes_max: payload_bytes_max / 2,
            began,
            room_taken_bytes: 0,
            checkpoint_blocks: Blocks(0),
            evictions: Vec::new(),
            answers: Vec::with_capacity(GROUP_COMMITS_MAX),
        }
    }

    pub fn is_full(&self) -> bool {
        debug_assert!(self.changes_decided <= GROUP_COMMITS_MAX);
        self.changes_decided == GROUP_COMMITS_MAX || !self.has_room_for_eviction()
    }

    pub fn has_room_for_eviction(&self) -> bool {
        self.evictions.len() < EVICTIONS_MAX && self.batch.payload_bytes() <= self.change_bytes_max
    }

    /// Has a cache count an eviction, once the batch is durable.
    pub fn count_eviction(&mut self, cache: Arc<CacheState>) {
        self.evictions.push(cache);
    }

    /// Keeps a caller's answer until [`Group::send_answers`].
    pub fn hold_answer(&mut self, reply: oneshot::Sender<Answer>, answer: Answer) {
        self.answers.push((reply, answer));
    }

    /// Answers all callers. If the batch has failed, then that failure is the outcome of every change.
    pub fn send_answers(self, batch_outcome: Result<(), Error>) {
        if batch_outcome.is_ok() {
            for cache in self.evictions {
                cache.evictions.fetch_add(1, Ordering::Relaxed);
            }
        }
        for (reply, mut answer) in self.answers {
            if batch_outcome.is_err() {
                answer.outcomes.fill(batch_outcome.clone());
            }
            // The caller may have given up.
            let _ = reply.send(answer);
        }
    }
}
