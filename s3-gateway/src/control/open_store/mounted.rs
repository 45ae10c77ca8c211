//! One mount of the store: the task that commits, each worker's way into the store, and the chores beside requests.
//!
//! Invariants:
//! - Chores run only while every worker has the store attached.
//! - The committing task outlives everything that could ask it for a commit.

use std::rc::Rc;
use std::sync::Arc;

use kantele_runtime::{Device, Stop, Task, spawn};
use kantele_store::{Options as MountOptions, Store};

use super::expiry::expire_uploads;
use super::scrub::Scrubber;
use super::steady_clock::SteadyClock;
use super::unmapping::unmap_freed_space;
use crate::control::error::Error;
use crate::state::{GatewayState, Shard};

/// A store whose index is in memory. End it with [`Mounted::close`].
pub struct Mounted<D: Device> {
    state: Arc<GatewayState<D>>,
    pub store: Store<D>,
    committing: Task<()>,
    /// `None` until the mount serves requests.
    expiry: Option<Task<()>>,
    unmapping: Stop,
    pub scrubber: Scrubber,
}

impl<D: Device> Mounted<D> {
    /// Reads the store from its devices. Requests find the store only after [`Mounted::serve`].
    pub async fn open(state: Arc<GatewayState<D>>, devices: &[D], options: MountOptions) -> Result<Self, Error> {
        let (store, owner) = Store::open(devices, options).await?;
        Ok(Self {
            state,
            store,
            committing: owner.spawn(),
            expiry: None,
            unmapping: Stop::default(),
            scrubber: Scrubber::default(),
        })
    }

    /// Lets requests find the store, and starts the chores.
    pub async fn serve(&mut self, clock: SteadyClock) -> Result<(), Error> {
        assert!(self.expiry.is_none(), "a mount begins to serve once");
        let store = self.store.clone();
        let attach = async move |shard: Rc<Shard<D>>| shard.attach_store(&store);
        for outcome in self.state.on_each_shard(attach).await {
            outcome?;
        }
        self.expiry = Some(spawn(expire_uploads(self.state.clone(), self.store.clone(), clock)));
        self.start_unmapping();
        Ok(())
    }

    fn start_unmapping(&self) {
        let state = self.state.clone();
        let token = self.unmapping.token();
        self.state.start_chore(async move |local| {
            token.or_stop(unmap_freed_space(&state, &local)).await;
        });
    }

    /// Stops the chores, takes the store away from requests, and waits for the commits that are queued.
    pub async fn close(mut self) {
        self.scrubber.stop().await;
        self.unmapping.stop().await;
        if let Some(expiry) = self.expiry {
            expiry.cancel().await;
        }
        let detach = async |shard: Rc<Shard<D>>| shard.detach_store().await;
        self.state.on_each_shard(detach).await;
        self.store.close();
        self.committing.await;
    }
}
