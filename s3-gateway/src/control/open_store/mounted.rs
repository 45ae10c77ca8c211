//! One mount of the store: its owner, each worker's way into it, and the chores that run beside requests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::{Device, Stop, Task, sleep, spawn};
use kantele_store::{Error as StoreError, LocalStore, Options, Store};

use super::expiry::{SteadyClock, expire_uploads};
use super::scrub::Scrubber;
use crate::Error;
use crate::context::Shared;

/// Space is unmapped when it has been free for one or two of these.
const UNMAP_ROUND: Duration = Duration::from_secs(1);

pub struct Mounted<D: Device> {
    shared: Arc<Shared<D>>,
    pub store: Store<D>,
    owner: Task<()>,
    expiry: Option<Task<()>>,
    unmapping: Stop,
    pub scrubber: Scrubber,
}

impl<D: Device> Mounted<D> {
    /// Requests find the store only after [`Mounted::serve`].
    pub async fn open(shared: Arc<Shared<D>>, devices: &[D], options: Options) -> Result<Self, Error> {
        let (store, owner) = Store::open(devices, options).await?;
        let (unmapping, scrubber) = Default::default();
        Ok(Self {
            shared,
            store,
            owner: spawn(owner.run()),
            expiry: None,
            unmapping,
            scrubber,
        })
    }

    pub async fn serve(&mut self, clock: SteadyClock) -> Result<(), Error> {
        let store = self.store.clone();
        let attached = self.shared.on_each_shard(async move |shard| {
            store
                .local(shard.pool.clone())
                .map(|local| drop(shard.store.replace(Some(local))))
        });
        attached.await.into_iter().collect::<Result<(), _>>()?;
        self.expiry = Some(spawn(expire_uploads(self.shared.clone(), self.store.clone(), clock)));
        let (shared, token) = (self.shared.clone(), self.unmapping.token());
        self.shared
            .start_chore(async move |local| _ = token.or_stop(unmap_freed_space(&shared, &local)).await);
        Ok(())
    }

    pub async fn close(mut self) {
        self.scrubber.stop().await;
        self.unmapping.stop().await;
        if let Some(expiry) = self.expiry {
            expiry.cancel().await;
        }
        self.shared
            .on_each_shard(async |shard| {
                if let Some(local) = shard.store.take() {
                    local.close().await;
                }
            })
            .await;
        self.store.close();
        self.owner.await;
    }
}

async fn unmap_freed_space<D: Device>(shared: &Shared<D>, local: &LocalStore<D>) {
    loop {
        sleep(UNMAP_ROUND).await;
        local.begin_unmap_round();
        if shared.settings().options.unmap_freed_space {
            // The device logs its own errors, and space that was not unmapped is only not trimmed.
            let _ = unmap_for_a_round(local).await;
        }
    }
}

/// It takes at most half of the devices' time.
async fn unmap_for_a_round<D: Device>(local: &LocalStore<D>) -> Result<(), StoreError> {
    let end = Instant::now() + UNMAP_ROUND;
    loop {
        let began = Instant::now();
        if began >= end || !local.unmap_batch().await? {
            return Ok(());
        }
        sleep(began.elapsed()).await;
    }
}
