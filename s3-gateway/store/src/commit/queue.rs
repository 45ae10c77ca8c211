//! How any thread asks the owner's tasks for something, and what they answer.
//!
//! Invariants:
//! - Each change in the committer's queue holds a place, so the queue has at most `CHANGES_QUEUED_MAX` of them.
//!   Beside them it has a request to evict for each write that waits for room.
//! - Each change that is submitted comes back with the answer, and the outcomes are of the first ones.

use std::sync::Arc;

use async_lock::{Semaphore, SemaphoreGuardArc};
use futures_channel::{mpsc, oneshot};
use futures_util::future;
use smallvec::{SmallVec, smallvec};

use super::change::Change;
use super::device_set::DeviceSet;
use crate::error::{Error, OpenError};
use crate::slice::{Slice, Work};
use crate::space::{Shortage, Space};

/// Callers with further changes wait for a place.
const CHANGES_QUEUED_MAX: usize = 16_384;
/// The places that all lists share for the changes behind their first. A few lists fill their groups with them, and many
/// lists together still keep another caller waiting for only a few groups more than single changes would.
const SPARE_PLACES: usize = 256;

/// The right to have one change in the queue.
pub type Place = SemaphoreGuardArc;

pub struct Queued {
    pub change: Change,
    /// The place goes with the change and not with its caller, who may give up while the change is still queued.
    _place: Option<Place>,
}

impl Queued {
    pub fn new(change: Change, place: Place) -> Self {
        Self {
            change,
            _place: Some(place),
        }
    }
}

/// Changes that are decided in this order. Most callers have only one, and that needs no allocation.
pub type QueuedChanges = SmallVec<[Queued; 1]>;
/// What became of each of some changes.
pub type Outcomes = SmallVec<[Result<(), Error>; 1]>;

/// The committer's answer to a list of changes.
pub struct Answer {
    /// The outcomes of the list's first changes.
    pub outcomes: Outcomes,
    /// The whole list. The caller's thread made the changes, and frees them faster than the committer's could.
    /// Those without an outcome may be submitted again: the group was full, or there is a shortage.
    pub changes: QueuedChanges,
    /// What the first change without an outcome lacks, if it lacks space.
    pub shortage: Option<Shortage>,
}

pub struct Submission {
    pub changes: QueuedChanges,
    /// The devices that hold data of these changes which may not be durable yet. Its writes have all completed.
    pub unflushed: DeviceSet,
    pub reply: oneshot::Sender<Answer>,
}

/// Ends when a checkpoint or a spill has ended, whether well or not. Its sender is dropped, and never used.
pub type JobEnd = future::Shared<oneshot::Receiver<()>>;

/// The committer's answer to a request for a checkpoint.
pub struct CheckpointUnderWay {
    pub end: JobEnd,
    /// Whether this checkpoint began before the request, and so may be of an older index.
    pub was_running: bool,
}

pub enum CommitterRequest {
    Commit(Submission),
    /// Asks for a checkpoint to be started, unless one is running.
    Checkpoint(oneshot::Sender<CheckpointUnderWay>),
}

/// Asks the grower to add a blank device.
pub struct GrowthRequest<D> {
    pub device: D,
    pub reply: oneshot::Sender<Result<(), OpenError>>,
}

/// The receiving ends of [`Queues`].
pub struct Inboxes<D> {
    pub committer: mpsc::UnboundedReceiver<CommitterRequest>,
    pub grower: mpsc::UnboundedReceiver<GrowthRequest<D>>,
}

/// The sending ends of the owner's queues. A request fails with [`Error::Closed`] once the owner takes no more.
pub struct Queues<D> {
    places: Arc<Semaphore>,
    spare_places: Arc<Semaphore>,
    committer: mpsc::UnboundedSender<CommitterRequest>,
    grower: mpsc::UnboundedSender<GrowthRequest<D>>,
}

impl<D> Queues<D> {
    pub fn new() -> (Self, Inboxes<D>) {
        let (committer, committer_inbox) = mpsc::unbounded();
        let (grower, grower_inbox) = mpsc::unbounded();
        let queues = Self {
            places: Arc::new(Semaphore::new(CHANGES_QUEUED_MAX - SPARE_PLACES)),
            spare_places: Arc::new(Semaphore::new(SPARE_PLACES)),
            committer,
            grower,
        };
        let inboxes = Inboxes {
            committer: committer_inbox,
            grower: grower_inbox,
        };
        (queues, inboxes)
    }

    /// Waits for a place. Whoever holds one must use [`Queues::spare_place`] for more, or callers could deadlock.
    pub async fn place(&self) -> Place {
        self.places.acquire_arc().await
    }

    /// A place for a further change of a list, if one is free now.
    pub fn spare_place(&self) -> Option<Place> {
        self.spare_places.try_acquire_arc()
    }

    /// Has the committer of the store with this space decide some changes.
    pub async fn submit(&self, changes: QueuedChanges, space: &Space) -> Result<Answer, Error> {
        let unflushed = devices_with_data(&changes, space).await;
        self.exchange(changes, unflushed).await
    }

    async fn exchange(&self, changes: QueuedChanges, unflushed: DeviceSet) -> Result<Answer, Error> {
        let (reply, answer) = oneshot::channel();
        send(
            &self.committer,
            CommitterRequest::Commit(Submission {
                changes,
                unflushed,
                reply,
            }),
        )?;
        answer.await.map_err(|_| Error::Closed)
    }

    /// Has caches give up so many bytes of room, or all that they can. Fails with [`Error::Full`] if that is nothing.
    pub async fn evict(&self, bytes: u64) -> Result<(), Error> {
        // The caller may hold a place already, and so must not wait for one.
        let request = Queued {
            change: Change::Evict {
                bytes,
                has_evicted: false,
            },
            _place: None,
        };
        let mut answer = self.exchange(smallvec![request], DeviceSet::default()).await?;
        answer.outcomes.pop().expect("an eviction always has an outcome")
    }

    pub async fn start_checkpoint(&self) -> Result<CheckpointUnderWay, Error> {
        let (reply, answer) = oneshot::channel();
        send(&self.committer, CommitterRequest::Checkpoint(reply))?;
        answer.await.map_err(|_| Error::Closed)
    }

    pub async fn add_device(&self, device: D) -> Result<(), OpenError> {
        let (reply, answer) = oneshot::channel();
        send(&self.grower, GrowthRequest { device, reply })?;
        answer.await.map_err(|_| Error::Closed)?
    }

    /// Refuses further requests. Those that are queued are still served.
    pub fn close(&self) {
        self.committer.close_channel();
        self.grower.close_channel();
    }
}

/// Content of another mount is left out. The committer refuses it, and it may name a device that this store lacks.
async fn devices_with_data(changes: &[Queued], space: &Space) -> DeviceSet {
    let mut devices = DeviceSet::default();
    let mut slice = Slice::default();
    let contents = changes.iter().filter_map(|queued| queued.change.written_content());
    for content in contents.filter(|content| content.belongs_to(space)) {
        for extent in content.held_extents() {
            devices.add_device_of(extent);
            slice.spend(Work::VISIT).await;
        }
    }
    devices
}

fn send<T>(queue: &mpsc::UnboundedSender<T>, request: T) -> Result<(), Error> {
    queue.unbounded_send(request).map_err(|_| Error::Closed)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_queue_has_as_many_places_as_its_limit_says() {
        let (queues, _inboxes) = Queues::<()>::new();
        let any_place = || queues.spare_place().or_else(|| queues.place().now_or_never());
        let mut places: Vec<_> = std::iter::from_fn(any_place).take(20_000).collect();
        assert_eq!(places.len(), 16_384);
        places.pop();
        assert!(queues.place().now_or_never().is_some());
    }
}
