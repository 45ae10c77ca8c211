//! The committer's end of its queue, which lets it look at the next group's changes before it takes them.
//!
//! Invariants:
//! - Requests are served in the order of their arrival.
//! - No further request is taken ahead once those that have been fill a group.

use std::collections::VecDeque;

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::StreamExt;

use super::device_set::DeviceSet;
use super::group::GROUP_COMMITS_MAX;
use super::queue::{CommitterRequest, Submission};

pub struct Inbox {
    queue: UnboundedReceiver<CommitterRequest>,
    /// The requests that have left the queue, and have not been served.
    ahead: VecDeque<CommitterRequest>,
    is_closed: bool,
}

/// How much of a group a request takes. Each counts, so that their number is bounded.
fn weight(request: &CommitterRequest) -> usize {
    match request {
        CommitterRequest::Commit(submission) => submission.changes.len().max(1),
        CommitterRequest::Checkpoint(_) => 1,
    }
}

impl Inbox {
    pub fn new(queue: UnboundedReceiver<CommitterRequest>) -> Self {
        Self {
            queue,
            ahead: VecDeque::with_capacity(GROUP_COMMITS_MAX),
            is_closed: false,
        }
    }

    /// Takes ahead what has arrived, up to a group's worth.
    pub fn take_ahead(&mut self) {
        let mut weight_ahead: usize = self.ahead.iter().map(weight).sum();
        while weight_ahead < GROUP_COMMITS_MAX && !self.is_closed {
            match self.queue.try_recv() {
                Ok(request) => {
                    weight_ahead += weight(&request);
                    self.ahead.push_back(request);
                }
                Err(error) if error.is_closed() => self.is_closed = true,
                Err(_) => break,
            }
        }
    }

    /// Whether [`Inbox::next`] would have to wait.
    pub fn is_idle(&mut self) -> bool {
        self.take_ahead();
        self.ahead.is_empty() && !self.is_closed
    }

    /// Waits for the next request. There is none once the queue is closed and empty.
    pub async fn next(&mut self) -> Option<CommitterRequest> {
        if self.is_idle() {
            return self.queue.next().await;
        }
        self.ahead.pop_front()
    }

    /// Returns the devices with the data of the next group. The caller must flush them, or else halt the store.
    pub fn hand_over_flushes(&mut self) -> DeviceSet {
        self.take_ahead();
        let mut devices = DeviceSet::default();
        for submission in self.submissions() {
            devices.add_all(std::mem::take(&mut submission.unflushed));
        }
        devices
    }

    /// The next request, if it has been taken ahead and is a submission which `may_join`.
    pub fn next_submission(&mut self, may_join: impl FnOnce(&Submission) -> bool) -> Option<Submission> {
        match self.ahead.pop_front()? {
            CommitterRequest::Commit(submission) if may_join(&submission) => Some(submission),
            other => {
                self.ahead.push_front(other);
                None
            }
        }
    }

    /// The submissions that have been taken ahead.
    pub fn submissions(&mut self) -> impl Iterator<Item = &mut Submission> {
        self.ahead.iter_mut().filter_map(|request| match request {
            CommitterRequest::Commit(submission) => Some(submission),
            CommitterRequest::Checkpoint(_) => None,
        })
    }
}
