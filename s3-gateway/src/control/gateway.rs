//! The gateway as a whole, from its start to its stop.
//!
//! Invariants:
//! - A [`Gateway`] stays on the thread that made it. That thread also accepts connections, and commits to the store.
//! - Only that thread replaces the settings. In a cluster its member replaces the users and the view, and the
//!   [`Gateway`] all else, so no change is lost to another.
//! - Every worker has been started before a listener, an RDMA device or a store is added.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use kantele_rdma::ShmListener;
use kantele_runtime::{Device, OutOfMemory, Remote, Task, sleep, spawn};

use super::cluster::Member;
use super::open_store::OpenStore;
use super::state_file::StateFile;
use crate::http::Listener;
use crate::state::{GatewayState, Settings, Worker};
use crate::stats::Stats;

/// How often the RDMA engine is asked to let go of what has been idle for too long.
const RDMA_SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// How long a stop waits for a shard's running requests.
const STOP_DRAIN_TIME: Duration = Duration::from_secs(5);

/// An S3 gateway, as its operator sees it. It starts with no listener, no user and no store.
pub struct Gateway<D: Device> {
    pub(super) state: Arc<GatewayState<D>>,
    pub(super) listeners: Vec<Listener>,
    pub(super) shm_listeners: Vec<ShmListener>,
    pub(super) store: Option<OpenStore<D>>,
    /// A target in a cluster has shards, and no store of its own.
    pub(super) member: Option<Member<D>>,
    pub(super) state_file: Option<StateFile>,
    rdma_sweeper: Task<()>,
}

impl<D: Device> Gateway<D> {
    /// Makes a gateway that serves its connections on these threads. There must be at least one.
    pub fn new(workers: Vec<Remote>) -> Self {
        let state = Arc::new(GatewayState::new(workers));
        Self {
            rdma_sweeper: spawn(sweep_rdma(state.clone())),
            state,
            listeners: Vec::new(),
            shm_listeners: Vec::new(),
            store: None,
            member: None,
            state_file: None,
        }
    }

    /// Gives each worker its state, unless it has that. This is left until it is needed, so that a target that serves
    /// no S3 allocates no buffers for it.
    pub(super) async fn start_workers(&self) -> Result<(), OutOfMemory> {
        let start_on = |worker: &Remote| {
            let state = self.state.clone();
            worker.run(async move || state.start_worker())
        };
        try_join_all(self.state.workers.iter().map(start_on)).await?;
        Ok(())
    }

    /// A copy of the current settings, to be changed and then made current.
    pub(super) fn draft_settings(&self) -> Settings {
        Settings::clone(&self.state.settings())
    }

    /// The counters of all workers together, and the state of each RDMA device.
    pub async fn stats(&self) -> Stats {
        let copy_stats = async |worker: Rc<Worker<D>>| worker.stats.borrow().clone();
        let of_workers = self.state.on_each_worker(copy_stats).await;
        let of_devices = Stats {
            rdma_devices: self.state.rdma.statuses(),
            ..Stats::default()
        };
        of_workers.into_iter().fold(of_devices, Stats::plus)
    }

    /// Lets running requests finish for a few seconds, and then closes everything.
    pub async fn stop(self) {
        // Requests that wait for a shard are forwarded to its next owner, so the listeners outlast the handovers.
        if let Some(member) = &self.member {
            member.resign_all(STOP_DRAIN_TIME).await;
        }
        join_all(self.listeners.into_iter().map(Listener::stop)).await;
        join_all(self.shm_listeners.into_iter().map(ShmListener::stop)).await;
        if let Some(member) = self.member {
            member.leave().await;
        }
        if let Some(store) = self.store {
            store.close().await;
        }
        self.rdma_sweeper.cancel().await;
        if let Some(log) = &self.state.settings().access_log {
            log.drain().await;
        }
        let state = self.state.clone();
        let end_worker = async move |worker: Rc<Worker<D>>| {
            worker.rdma.drain().await;
            state.per_worker.take();
        };
        self.state.on_each_worker(end_worker).await;
    }
}

async fn sweep_rdma<D: Device>(state: Arc<GatewayState<D>>) {
    loop {
        sleep(RDMA_SWEEP_INTERVAL).await;
        state.rdma.sweep();
    }
}
