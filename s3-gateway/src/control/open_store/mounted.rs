//! One mount of the store: the task that commits, each worker's way into the store, and the chores beside requests.
//!
//! Invariants:
//! - Chores run only while every worker has the store attached.
//! - The committing task outlives everything that could ask it for a commit.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kantele_runtime::{Device, Stop, Task, sleep, spawn};
use kantele_store::{Options as MountOptions, Store, TICK_INTERVAL};

use super::expiry::expire;
use super::fullness::FullnessLog;
use super::scrub::Scrubber;
use super::steady_clock::SteadyClock;
use super::unmapping::unmap_freed_space;
use crate::control::error::Error;
use crate::state::{GatewayState, Role, Worker};

/// A store whose index is in memory. End it with [`Mounted::close`].
pub struct Mounted<D: Device> {
    state: Arc<GatewayState<D>>,
    role: Role,
    pub store: Store<D>,
    committing: Task<()>,
    /// The chores on this thread. There are none until the mount serves requests.
    chores: Vec<Task<()>>,
    unmapping: Stop,
    pub scrubber: Scrubber,
}

impl<D: Device> Mounted<D> {
    /// Reads the store from its devices. Requests find the store only after [`Mounted::serve`].
    pub async fn open(
        state: Arc<GatewayState<D>>,
        role: Role,
        devices: &[D],
        options: MountOptions,
    ) -> Result<Self, Error> {
        let (store, owner) = Store::open(devices, options).await?;
        Ok(Self {
            state,
            role,
            store,
            committing: owner.spawn(),
            chores: Vec::new(),
            unmapping: Stop::default(),
            scrubber: Scrubber::default(),
        })
    }

    /// Lets requests find the store, and starts the chores.
    pub async fn serve(&mut self, clock: SteadyClock) -> Result<(), Error> {
        assert!(self.chores.is_empty(), "a mount begins to serve once");
        let store = self.store.clone();
        let role = self.role.clone();
        let attach = async move |worker: Rc<Worker<D>>| worker.attach_store(&role, &store);
        for outcome in self.state.on_each_worker(attach).await {
            outcome?;
        }
        self.chores.push(spawn(tick(self.store.clone(), clock.clone())));
        self.chores
            .push(spawn(expire(self.state.clone(), self.store.clone(), clock)));
        self.start_unmapping();
        Ok(())
    }

    fn start_unmapping(&self) {
        let state = self.state.clone();
        let token = self.unmapping.token();
        self.state.start_chore(self.role.clone(), async move |local| {
            token.or_stop(unmap_freed_space(&state, &local)).await;
        });
    }

    /// Stops the chores, takes the store away from requests, and waits for the commits that are queued.
    pub async fn close(mut self) {
        self.scrubber.stop().await;
        self.unmapping.stop().await;
        for chore in self.chores {
            chore.cancel().await;
        }
        let role = self.role;
        let detach = async move |worker: Rc<Worker<D>>| worker.detach_store(&role).await;
        self.state.on_each_worker(detach).await;
        self.store.close();
        self.committing.await;
    }
}

/// The chore for what must be done on time, however long a sweep takes. It runs until it is dropped.
async fn tick<D: Device>(store: Store<D>, clock: SteadyClock) {
    let mut fullness = FullnessLog::from(&store.status());
    loop {
        // Asking the clock is how it learns of steps.
        clock.earliest_now_ms(Duration::ZERO);
        sleep(TICK_INTERVAL).await;
        store.tick();
        fullness.look_at(&store.status());
    }
}
