//! Managing the store: opening, closing and growing it, scrubbing it, and pinning its objects.
//!
//! In a cluster, `shard` says which store is meant. It may be left out while only one is open here.

use kantele_runtime::Device;

use super::cluster::require_whole_buckets;
use super::error::Error;
use super::gateway::Gateway;
use super::open_store::{Claim, Host, OpenStore, ScrubStatus, StoreStatus};
use super::pinned_object::PinnedObject;
use crate::config::StoreConfig;
use crate::state::{GatewayState, Role};

impl<D: Device> Gateway<D> {
    /// Opens the store on `devices`, which are the bdevs that the config names. A gateway has one store at most.
    pub async fn open_store(&mut self, config: StoreConfig, devices: Vec<D>, host: Host) -> Result<(), Error> {
        if self.store.is_some() {
            return Err(Error::StoreOpen);
        }
        self.require_no_cluster("whose stores are opened by s3_add_shard")?;
        self.start_workers().await?;
        let is_writable = !config.salvage;
        let store = OpenStore::open(
            self.state.clone(),
            Role::Sole,
            config,
            devices,
            host,
            Claim::of_operator(),
        )
        .await?;
        if is_writable && let Err(error) = require_whole_buckets(store.store()?).await {
            store.close().await;
            return Err(error);
        }
        self.store = Some(store);
        self.set_outage(None);
        Ok(())
    }

    /// Closes the store. Requests that are running fail. When this returns the devices have been let go, except by I/O
    /// that is overdue.
    pub async fn close_store(&mut self) -> Result<(), Error> {
        self.require_no_cluster("whose stores are closed by s3_remove_shard")?;
        let store = self.store.take().ok_or(Error::NoStore)?;
        self.set_outage(store.displacement().map(|cause| cause.to_string()));
        store.close().await;
        Ok(())
    }

    /// Says who has taken the store away, if anyone has. Such a store is only good for closing.
    pub fn store_displacement(&self) -> Option<kantele_store::Error> {
        self.store.as_ref()?.displacement()
    }

    /// Whether the failure of a device has halted the store, so that it takes no writes until it is mounted anew.
    pub fn store_needs_remount(&self) -> bool {
        self.store.as_ref().is_some_and(OpenStore::needs_remount)
    }

    /// Mounts the store anew. Requests that are running fail, and pins lapse.
    pub async fn remount_store(&mut self) -> Result<(), Error> {
        self.set_outage(Some("it is being opened anew, after the failure of a bdev".into()));
        self.store_mut()?.remount().await;
        Ok(())
    }

    /// The config that opens the same store at the next start, if a store is open.
    pub fn store_config(&self) -> Option<StoreConfig> {
        self.store.as_ref().map(OpenStore::config)
    }

    pub fn store_status(&self, shard: Option<&str>) -> Result<StoreStatus, Error> {
        self.look_at_store(shard, OpenStore::status)
    }

    /// Formats a blank device, and makes it part of the store.
    pub async fn grow_store(&mut self, shard: Option<&str>, device: D, allow_unsafe_mirror: bool) -> Result<(), Error> {
        match self.steward_for(shard)? {
            Some(steward) => steward.grow(device, allow_unsafe_mirror).await,
            None => self.store_mut()?.grow(device, allow_unsafe_mirror).await,
        }
    }

    /// Holds the current version of an object, to be read outside S3.
    pub fn pin_object(&self, bucket: &str, key: &str) -> Result<PinnedObject<D>, Error> {
        self.require_no_cluster("where an object can move to another target, and so cannot be a bdev")?;
        let store = self.store()?.store()?;
        PinnedObject::find(self.state.clone(), store, bucket, key)
    }

    /// Moves a pin that has lapsed to the current mount. Returns false if its version is not in the store any more.
    pub fn renew_pin(&self, pinned: &PinnedObject<D>) -> Result<bool, Error> {
        let store = self.store()?.store()?;
        Ok(pinned.renew(store))
    }

    pub async fn start_scrub(&mut self, shard: Option<&str>) -> Result<(), Error> {
        self.change_store(shard, async |store| store.start_scrub()).await
    }

    pub async fn stop_scrub(&mut self, shard: Option<&str>) -> Result<(), Error> {
        self.change_store(shard, OpenStore::stop_scrub).await
    }

    /// The progress and the findings of the last scrub of this mount.
    pub fn scrub_status(&self, shard: Option<&str>) -> Result<ScrubStatus, Error> {
        self.look_at_store(shard, OpenStore::scrub_status)
    }

    fn look_at_store<T>(&self, shard: Option<&str>, look: fn(&OpenStore<D>) -> Result<T, Error>) -> Result<T, Error> {
        match self.steward_for(shard)? {
            Some(steward) => steward.look_at_store(look),
            None => look(self.store()?),
        }
    }

    async fn change_store(
        &mut self,
        shard: Option<&str>,
        change: impl AsyncFnOnce(&mut OpenStore<D>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        match self.steward_for(shard)? {
            Some(steward) => steward.change_store(change).await,
            None => change(self.store_mut()?).await,
        }
    }

    pub(super) fn store(&self) -> Result<&OpenStore<D>, Error> {
        self.store.as_ref().ok_or_else(|| why_no_store(&self.state))
    }

    fn store_mut(&mut self) -> Result<&mut OpenStore<D>, Error> {
        self.store.as_mut().ok_or_else(|| why_no_store(&self.state))
    }

    /// Sets the cause that requests and management calls are told when they find no store.
    fn set_outage(&self, cause: Option<String>) {
        let mut settings = self.draft_settings();
        settings.store_outage = cause;
        self.state.replace_settings(settings);
    }
}

fn why_no_store<D: Device>(state: &GatewayState<D>) -> Error {
    match &state.settings().store_outage {
        Some(cause) => Error::StoreOutage(cause.clone()),
        None => Error::NoStore,
    }
}
