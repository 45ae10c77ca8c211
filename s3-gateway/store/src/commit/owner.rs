//! The one task that commits. It takes whatever requests are waiting as a group, which shares both flushes:
//! data, flush, log batch, flush, publish, reply. Checkpoints are written beside that.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use futures_channel::{mpsc, oneshot};
use futures_util::StreamExt;
use futures_util::future::{self, FutureExt};
use futures_util::lock::Mutex;
use kantele_runtime::{Device, yield_now};

use super::state::{Decide, Done, Reply, Request, StoreState as Shared};
use crate::disks::members::{self, Member};
use crate::disks::{Barrier, Disks, unmap};
use crate::error::require_within as within;
use crate::format::{LogPosition, Record, Superblock, narrow};
use crate::index::{Footprint, Index, Trail};
use crate::limits::DEVICES_MAX;
use crate::metadata::{Checkpoint, Journal};
use crate::slice::{Slice, Work};
use crate::space::{Shortage, Sweeper};
use crate::{Error, OpenError};

pub const GROUP_COMMITS_MAX: usize = 64;
/// Replaying a record costs several times as much as loading it from a checkpoint. To keep restarts quick, the log
/// may grow to this fraction of the index, or to `REPLAY_BYTES_FLOOR`, before a checkpoint is due.
const REPLAY_FRACTION: u64 = 16;
const REPLAY_BYTES_FLOOR: u64 = 4 << 20;

/// What a mount found.
pub struct Durable {
    pub superblock: Superblock,
    pub checkpoint: Checkpoint,
    pub journal: Journal,
    pub index: Index,
}

/// What committing and checkpointing share.
struct Common<D: Device> {
    shared: Arc<Shared<D>>,
    disks: Disks<D>,
    /// As it is on device 0.
    superblock: RefCell<Superblock>,
    /// Closing does not wait for a checkpoint, and both write the superblock.
    superblock_turn: Mutex<()>,
}

impl<D: Device> Common<D> {
    /// After a failed write or flush, nobody knows what the disk holds; only a mount can find out.
    fn halt(&self, cause: Error) -> Error {
        self.shared.health.halt(cause)
    }

    fn require_writable(&self) -> Result<(), Error> {
        self.shared.health.require_writable()
    }

    async fn update_superblock(&self, change: impl FnOnce(&mut Superblock)) -> Result<(), Error> {
        let _turn = self.superblock_turn.lock().await;
        self.require_writable()?;
        let mut superblock = self.superblock.borrow().clone();
        superblock.generation += 1;
        change(&mut superblock);
        members::write_superblock(&self.disks, 0, &superblock, 0)
            .await
            .map_err(|cause| self.halt(cause))?;
        self.superblock.replace(superblock);
        Ok(())
    }

    async fn add_device(&self, device: D) -> Result<(), OpenError> {
        self.require_writable()?;
        let mut label = self.superblock.borrow().clone();
        if label.tags.len() == DEVICES_MAX {
            return Err(OpenError::DeviceCount);
        }
        // It was blank when it was checked, but it may be a second name for a device that has been formatted since.
        if let Some(Member { superblock, .. }) = Member::read(&device).await? {
            let device = members::name(&device);
            if superblock.store_id != label.store_id {
                return Err(OpenError::Foreign {
                    device,
                    other: self.disks.name(0),
                });
            } else if superblock.device_index < label.tags.len() {
                return Err(OpenError::Duplicate {
                    device,
                    other: self.disks.name(superblock.device_index),
                });
            }
        }
        // The tag is a generation of device 0 that no other attempt to add a device has had.
        self.update_superblock(|_| {}).await?;
        let tag = narrow((label.generation + 1) % (1 << 32));
        label.device_index = label.tags.len();
        label.tags.push(tag);
        label.device_blocks = members::blocks(&device);
        (label.log_blocks, label.log_start, label.checkpoint, label.log_reached) = Default::default();
        Member::format(&device, &label).await?;

        self.update_superblock(|superblock| superblock.tags.push(tag)).await?;
        self.shared.devices.write().unwrap().push(device);
        self.shared
            .space
            .add_device(label.first_data_block()..label.device_blocks, true);
        Ok(())
    }

    /// Makes a checkpoint that has been written the one that mounts start from. A failure halts the store.
    async fn adopt(&self, checkpoint: &Checkpoint, log_start: LogPosition) -> Result<(), Error> {
        let devices: BTreeSet<usize> = checkpoint.extents.iter().map(|extent| extent.start.device()).collect();
        self.disks
            .flush(Barrier::Checkpoint, devices)
            .await
            .map_err(|cause| self.halt(cause))?;
        self.update_superblock(|block| (block.checkpoint, block.log_start) = (checkpoint.root, log_start))
            .await
    }

    async fn write_checkpoints(&self, mut stored: Checkpoint, mut jobs: mpsc::UnboundedReceiver<Job>) {
        let space = &self.shared.space;
        while let Some(Job {
            mut index,
            log_start,
            _done,
        }) = jobs.next().await
        {
            unmap::all_if_host_is_full(&self.disks, space).await;
            let mut checkpoint = Checkpoint::default();
            let mut failure = None;
            let unneeded = match checkpoint
                .write(&self.disks, space, std::iter::from_fn(|| index.pop_first()))
                .await
            {
                // Nothing points to it yet, and the log still has everything.
                Err(cause) if cause.is_host_full() => {
                    space.health.note_failure(&cause);
                    failure = Some(cause);
                    checkpoint
                }
                Err(cause) => {
                    self.halt(cause);
                    Checkpoint::default()
                }
                Ok(()) => match self.adopt(&checkpoint, log_start).await {
                    Ok(()) => std::mem::replace(&mut stored, checkpoint),
                    Err(_) => Checkpoint::default(),
                },
            };
            for extents in unneeded.extents.chunks(256) {
                space.release_checkpoint(extents);
                yield_now().await;
            }
            index.drop_in_slices(space).await;
            space.health.end_checkpoint(failure);
            space.end_checkpoint(stored.blocks());
        }
    }
}

struct Job {
    index: Index,
    log_start: LogPosition,
    _done: oneshot::Sender<()>,
}

#[derive(Default)]
struct Group {
    payload: Vec<u8>,
    slice: Slice,
    trail: Trail,
    devices_with_data: BTreeSet<usize>,
    /// Refusals wait too, since they may rest on a commit that is not durable yet.
    replies: Vec<(Reply, Result<(), Shortage>)>,
}

struct Committer<'a, D: Device> {
    common: &'a Common<D>,
    journal: Journal,
    /// The published index, and the group that is on its way to the disk.
    index: Index,
    entries_max: u64,
    jobs: mpsc::UnboundedSender<Job>,
    checkpoint: Option<Done>,
    /// Why the log's reserve could not be topped up. What is left of it is for deletes.
    log_shortage: Option<Error>,
}

impl<D: Device> Committer<'_, D> {
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Request<D>>) -> Index {
        self.top_up_log().await;
        self.seal().await;
        let mut held_over = None;
        while let Some(request) = if held_over.is_some() {
            held_over.take()
        } else {
            inbox.next().await
        } {
            match request {
                Request::Commit(decide, reply) => {
                    self.top_up_log().await;
                    let mut group = Group::default();
                    self.admit(&mut group, decide, reply).await;
                    while held_over.is_none()
                        && group.replies.len() < GROUP_COMMITS_MAX
                        && group.payload.len() <= self.commit_bytes_max()
                    {
                        group.slice.spend(Work::CHANGE).await;
                        match inbox.try_recv() {
                            Ok(Request::Commit(decide, reply)) => self.admit(&mut group, decide, reply).await,
                            Ok(other) => held_over = Some(other),
                            Err(_) => break,
                        }
                    }
                    self.commit(group).await;
                }
                Request::Checkpoint(reply) => {
                    let was_running = self.running_checkpoint().is_some();
                    drop(reply.send((self.start_checkpoint(), was_running)));
                }
                Request::AddDevice(device, reply) => {
                    future::OptionFuture::from(self.running_checkpoint()).await;
                    drop(reply.send(self.common.add_device(device).await));
                }
            }
            yield_now().await;
        }
        self.seal().await;
        let note_end = |superblock: &mut Superblock| {
            superblock.log_reached = self.journal.reached();
            superblock.is_trimmed = self.common.shared.space.is_trimmed() && self.running_checkpoint().is_none();
        };
        // A failure is logged where it halts the store.
        let _ = self.common.update_superblock(note_end).await;
        self.index
    }

    async fn top_up_log(&mut self) {
        self.log_shortage = None;
        if self.journal.has_reserve() || self.common.require_writable().is_err() {
            return;
        }
        let (disks, space) = (&self.common.disks, &self.common.shared.space);
        unmap::all_if_host_is_full(disks, space).await;
        self.log_shortage = self.journal.provision_reserve(disks).await.err();
        self.log_shortage
            .iter()
            .for_each(|cause| space.health.note_failure(cause));
    }

    /// A group stops growing at half a batch, so one more commit always fits.
    fn commit_bytes_max(&self) -> usize {
        self.journal.payload_bytes_max() / 2
    }

    async fn admit(&mut self, group: &mut Group, decide: Decide, reply: Reply) {
        let before = group.payload.len();
        let outcome = self
            .stage(group, &decide)
            .await
            .inspect_err(|_| group.payload.truncate(before));
        group.replies.push((reply, outcome));
    }

    async fn stage(&mut self, group: &mut Group, decide: &Decide) -> Result<(), Shortage> {
        self.common.require_writable()?;
        let records = decide(&self.index)?;
        let before = group.payload.len();
        let mut growth = 0;
        for record in &records {
            record.encode(&mut group.payload);
            match record {
                Record::Put(head, content) => {
                    if self.index.entries() >= self.entries_max && self.index.get(head.key()).is_none() {
                        return Err(Error::TooManyEntries(self.entries_max).into());
                    }
                    group
                        .devices_with_data
                        .extend(content.extents().map(|extent| extent.start.device()));
                    growth += Footprint::of(head, content).checkpoint_bytes;
                }
                Record::Join(head, ..) | Record::Relabel(head, _) => {
                    growth += Footprint::of_head(head).checkpoint_bytes
                }
                _ => {}
            }
        }
        within(
            "bytes in one commit",
            (group.payload.len() - before) as u64,
            self.commit_bytes_max() as u64,
        )?;
        let space = &self.common.shared.space;
        if growth > 0 {
            self.log_shortage.clone().map_or(Ok(()), Err)?;
            space.grow_index(self.index.checkpoint_bytes() + growth)?;
        }
        for record in records {
            self.index
                .apply(record, &mut group.slice, Some(&mut group.trail))
                .await
                .expect("the records were decided against this index");
        }
        Ok(())
    }

    async fn commit(&mut self, mut group: Group) {
        let mut failure = None;
        if !group.payload.is_empty() {
            let shared = &self.common.shared;
            match self.append(&group.payload, group.devices_with_data).await {
                Ok(()) => {
                    let replaced = std::mem::replace(&mut *shared.published.write().unwrap(), self.index.clone());
                    // Only now can the extents of what was overwritten or deleted become free.
                    drop(replaced);
                    group.trail.drop_oldest_first(&mut group.slice).await;
                }
                Err(cause) => {
                    failure = Some(cause);
                    self.index = shared.published.read().unwrap().clone();
                    group.trail.drop_newest_first(&mut group.slice).await;
                }
            }
            shared.space.shrink_index(self.index.checkpoint_bytes());
        }
        for (reply, outcome) in group.replies {
            drop(reply.send(failure.clone().map_or(outcome, |failure| Err(failure.into()))));
        }
        let long_replay = self.journal.bytes_since_checkpoint
            > REPLAY_BYTES_FLOOR.max(self.index.checkpoint_bytes() / REPLAY_FRACTION);
        let is_owed = self.common.shared.health.is_checkpoint_owed();
        if long_replay || is_owed || self.journal.is_half_full(self.log_start()) {
            drop(self.start_checkpoint());
        }
    }

    fn log_start(&self) -> LogPosition {
        self.common.superblock.borrow().log_start
    }

    /// It halts the store if it fails after its first write or flush.
    async fn append(&mut self, payload: &[u8], devices_with_data: BTreeSet<usize>) -> Result<(), Error> {
        let (disks, space) = (&self.common.disks, &self.common.shared.space);
        while !self.journal.has_room(self.log_start(), payload.len()) {
            let _ = self.start_checkpoint().await;
            space.health.require_writable()?;
            space.health.require_last_checkpoint()?;
        }
        self.journal.provision_batch(disks, payload.len()).await?;
        let durable = async {
            disks.flush(Barrier::Data, devices_with_data).await?;
            self.journal.append(disks, payload).await?;
            // After a pause, a successor may have read the log before this batch was in it.
            disks.lease.confirm().await
        };
        durable.await.map_err(|cause| self.common.halt(cause))
    }

    async fn seal(&mut self) {
        if !self.journal.sealed && self.common.require_writable().is_ok() {
            // A failure has halted the store, or else the host is full and the log stays as a crash would leave it.
            let _ = self.append(&[], BTreeSet::new()).await;
        }
    }

    fn running_checkpoint(&self) -> Option<Done> {
        self.checkpoint
            .clone()
            .filter(|done| done.clone().now_or_never().is_none())
    }

    /// Or joins the one that is running.
    fn start_checkpoint(&mut self) -> Done {
        if let Some(running) = self.running_checkpoint() {
            return running;
        }
        let (sender, done) = oneshot::channel();
        if self.common.require_writable().is_ok() {
            let index = self.common.shared.published.read().unwrap().clone();
            self.common.shared.space.begin_checkpoint(index.checkpoint_bytes());
            self.journal.bytes_since_checkpoint = 0;
            let job = Job {
                index,
                log_start: self.journal.end,
                _done: sender,
            };
            self.jobs
                .unbounded_send(job)
                .expect("checkpoints are written for as long as commits are");
        }
        self.checkpoint.insert(done.shared()).clone()
    }
}

/// Commits for a store. [`Owner::run`] must be polled for as long as the store is open.
#[must_use]
pub struct Owner<D: Device> {
    common: Common<D>,
    checkpoint: Checkpoint,
    journal: Journal,
    index: Index,
    inbox: mpsc::UnboundedReceiver<Request<D>>,
    entries_max: u64,
}

impl<D: Device> Owner<D> {
    pub(crate) fn new(
        shared: Arc<Shared<D>>,
        disks: Disks<D>,
        Durable {
            superblock,
            checkpoint,
            journal,
            index,
        }: Durable,
        inbox: mpsc::UnboundedReceiver<Request<D>>,
        entries_max: u64,
    ) -> Self {
        let common = Common {
            shared,
            disks,
            superblock: RefCell::new(superblock),
            superblock_turn: Mutex::default(),
        };
        Self {
            common,
            checkpoint,
            journal,
            index,
            inbox,
            entries_max,
        }
    }

    pub(crate) async fn add_device(&self, device: D) -> Result<(), OpenError> {
        self.common.add_device(device).await
    }

    /// Ends after [`Store::close`](crate::Store::close), when the devices have been let go.
    pub async fn run(self) {
        let Self {
            common,
            checkpoint,
            journal,
            index,
            inbox,
            entries_max,
        } = self;
        let (jobs, queued_jobs) = mpsc::unbounded();
        let committer = Committer {
            common: &common,
            journal,
            index,
            entries_max,
            jobs,
            checkpoint: None,
            log_shortage: None,
        };
        let commits = async {
            let index = committer.run(inbox).await;
            // This also makes a running checkpoint give up.
            common.shared.health.refuse(Error::Closed);
            index
        };
        let sweeper = Sweeper::new(common.shared.space.litter.clone());
        let work = std::pin::pin!(future::join(commits, common.write_checkpoints(checkpoint, queued_jobs)));
        let future::Either::Left(((index, ()), _)) = future::select(work, std::pin::pin!(sweeper.run())).await else {
            unreachable!("sweeping never ends")
        };
        common.disks.close().await;
        common.shared.devices.write().unwrap().clear();
        *common.shared.published.write().unwrap() = Index::default();
        index.drop_in_slices(&common.shared.space).await;
    }
}
