//! Running the tasks that write a store's metadata, and ending them in order.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join, join3, select};
use kantele_runtime::{Device, Task, spawn_ahead};

use super::checkpointer::Checkpointer;
use super::committer::Committer;
use super::grower::Grower;
use super::jobs::Starter;
use super::log_keeper::LogKeeper;
use super::owner_state::OwnerState;
use super::queue::Inboxes;
use super::spiller::Spiller;
use super::store_state::StoreState;
use crate::disks::Disks;
use crate::error::OpenError;
use crate::format::Superblock;
use crate::index::Index;
use crate::metadata::{Checkpoint, Journal, Spill};
use crate::space::Sweeper;

/// The metadata on the disk, as a mount leaves it.
pub struct Durable {
    /// The superblock of device 0.
    pub superblock: Superblock,
    pub checkpoint: Checkpoint,
    pub spill: Option<Spill>,
    pub journal: Journal,
}

/// What one of the owner's tasks does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// The work that callers wait for: commits, and adding devices.
    Committing,
    /// The bulk work: checkpoints, spills, and freeing.
    Housekeeping,
}

/// Commits for a store, writes its checkpoints, and adds its devices. It must run for as long as the store is open,
/// and ends after [`Store::close`](crate::Store::close), when it has let go of the devices.
#[must_use]
pub struct Owner<D: Device> {
    foreground: Foreground<D>,
    background: Background<D>,
}

impl<D: Device> Owner<D> {
    pub(crate) fn new(store: Arc<StoreState<D>>, inboxes: Inboxes<D>, disks: Disks<D>, durable: Durable) -> Self {
        let owner = Rc::new(OwnerState::new(store, disks, durable.superblock, durable.spill));
        let (checkpoints, checkpoint_jobs) = Starter::new();
        let checkpointer = Checkpointer {
            owner: owner.clone(),
            jobs: checkpoint_jobs,
            stored: durable.checkpoint,
        };
        let (spills, spill_jobs) = Starter::new();
        let spiller = Spiller {
            owner: owner.clone(),
            jobs: spill_jobs,
        };
        let log = LogKeeper {
            owner: owner.clone(),
            journal: durable.journal,
            checkpoints,
            spills,
        };
        let committer = Committer::new(inboxes.committer, log);
        let grower = Grower {
            owner: owner.clone(),
            inbox: inboxes.grower,
        };
        Self {
            foreground: Foreground { committer, grower },
            background: Background {
                owner,
                checkpointer,
                spiller,
            },
        }
    }

    /// Adds a blank device before the owner runs.
    pub(crate) async fn add_device(&mut self, device: D) -> Result<(), OpenError> {
        self.foreground.grower.add_device(device).await
    }

    /// Runs the owner on this thread's executor, ahead of the thread's other tasks, however many are ready.
    ///
    /// Every write waits for the committer. Every write waits for a spill too, if that falls behind until the log is
    /// full, or while it has the turn to flush.
    pub fn spawn(self) -> Task<()> {
        self.spawn_with(|_, task| spawn_ahead(task))
    }

    /// As [`Owner::spawn`], for a caller that starts each of the owner's two tasks itself, such as to time them.
    pub fn spawn_with(self, spawn: impl Fn(Duty, LocalBoxFuture<'static, ()>) -> Task<()>) -> Task<()> {
        let foreground = spawn(Duty::Committing, self.foreground.run().boxed_local());
        spawn(Duty::Housekeeping, self.background.run_beside(foreground).boxed_local())
    }

    /// Runs the owner as one future, on any executor.
    pub async fn run(self) {
        self.background.run_beside(self.foreground.run()).await;
    }
}

/// The work that callers wait for.
struct Foreground<D: Device> {
    committer: Committer<D>,
    grower: Grower<D>,
}

impl<D: Device> Foreground<D> {
    async fn run(mut self) {
        join(self.committer.serve(), self.grower.serve()).await;
        self.committer.close().await;
    }
}

/// The bulk work: checkpoints, spills, and freeing.
struct Background<D: Device> {
    owner: Rc<OwnerState<D>>,
    checkpointer: Checkpointer<D>,
    spiller: Spiller<D>,
}

impl<D: Device> Background<D> {
    /// Runs until the foreground has ended and the last checkpoint has too, and then lets go of everything.
    async fn run_beside(self, foreground: impl Future<Output = ()>) {
        let store = &self.owner.store;
        let sweeper = Sweeper::new(store.space.litter.clone());
        let work = pin!(join3(foreground, self.checkpointer.serve(), self.spiller.serve()));
        // Sweeping never ends by itself.
        select(work, pin!(sweeper.run())).await;

        self.owner.disks.close().await;
        store.devices.write().unwrap().clear();
        let index = store.published.publish(Index::default());
        index.drop_in_slices(&store.space).await;
    }
}
