//! Looking after one shard that this target is ready to own: winning it, keeping its store open, and letting it go.
//!
//! Invariants:
//! - The store is opened only while etcd names this target's lease as the shard's owner, and only if it is the store that
//!   etcd knows.
//! - It stays open while the shard has no owner, so caches go on, and the shard is served again with no new mount.
//! - A target asks for a shard only when it has just read that shard's bdevs.
//! - One step, handover or resignation runs at a time, and none is dropped halfway.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::{Mutex, RwLock};
use kantele_etcd::Revision;
use kantele_runtime::{Device, Durability, sleep, timeout};

use super::tenancy::{Premises, Tenancy};
use crate::cluster::records::{Key, OwnerRecord, Phase};
use crate::cluster::{Catalog, Cluster, Leased, Plan, Unavailable};
use crate::config::ShardConfig;
use crate::control::error::Error;
use crate::control::open_store::{Host, OpenStore};
use crate::state::GatewayState;

/// How often a steward looks at its store when etcd has no news.
const TICK: Duration = Duration::from_millis(250);
/// After a failure, other targets get this long to take the shard.
const BACKOFF: Duration = Duration::from_secs(2);
/// The backoff doubles this often for a store that does not open, since each try disturbs the whole cluster.
const BACKOFF_DOUBLINGS_MAX: u32 = 3;
/// How long a standby leaves its shard to others, which may be starting at the same time.
const STANDBY_TIME: Duration = Duration::from_secs(30);
/// A target waits this long for each shard that it owns before it asks for one more, so the least busy one wins.
const DELAY_PER_SHARD: Duration = Duration::from_millis(100);
const DELAY_MAX: Duration = Duration::from_secs(1);

pub struct Steward<D: Device> {
    pub name: String,
    pub(super) cluster: Arc<Cluster>,
    premises: RefCell<Premises<D>>,
    pub(super) turn: Mutex<()>,
    /// It is locked for writing only to open, change or close the store.
    pub(super) tenancy: RwLock<Option<Tenancy<D>>>,
    pub(super) is_resigning: Cell<bool>,
    /// When the steward may next ask for the shard.
    not_before: Cell<Instant>,
    /// How often in a row the store has not opened.
    failed_openings: Cell<u32>,
    /// Why the last step has failed, if it has.
    failure: RefCell<Option<String>>,
}

impl<D: Device> Steward<D> {
    /// Takes the first step. If that fails, nothing is left open.
    pub async fn start(
        state: Arc<GatewayState<D>>,
        cluster: Arc<Cluster>,
        config: ShardConfig,
        devices: Vec<D>,
        host: fn() -> Host,
    ) -> Result<Rc<Self>, Error> {
        let is_standby = config.standby;
        let steward = Self {
            name: config.name.clone(),
            premises: RefCell::new(Premises {
                state,
                cluster: cluster.clone(),
                config,
                devices,
                host,
            }),
            cluster,
            turn: Mutex::new(()),
            tenancy: RwLock::new(None),
            is_resigning: Cell::new(false),
            not_before: Cell::new(Instant::now() + if is_standby { STANDBY_TIME } else { Duration::ZERO }),
            failed_openings: Cell::new(0),
            failure: RefCell::default(),
        };
        let outcome = steward.first_step(is_standby).await;
        // A takeover is meant for once.
        steward.premises.borrow_mut().config.takeover = false;
        if let Err(error) = outcome {
            steward.close().await;
            // If etcd cannot be told, the member's duties tell it later.
            let _ = steward.release().await;
            return Err(error);
        }
        Ok(Rc::new(steward))
    }

    async fn first_step(&self, is_standby: bool) -> Result<(), Error> {
        let catalog = self.cluster.catalog();
        if !self.cluster.is_current(&catalog) {
            return Err(Unavailable::NoLease.into());
        }
        self.premises().check_store(&catalog).await?;
        if is_standby || !self.ask_for_shard().await? {
            if catalog.shards.get(&self.name).is_some_and(|record| !record.is_fenced) {
                log::warn!("shard {:?} {}", self.name, super::tenancy::NO_FAILOVER);
            }
            return Ok(());
        }
        self.open().await?;
        self.tend().await
    }

    /// Runs until it is dropped, which must wait for the steward's resignation.
    pub async fn run(self: Rc<Self>) {
        loop {
            let news = self.cluster.news();
            let turn = self.turn.lock().await;
            if !self.is_resigning() {
                self.step_and_report().await;
            }
            drop(turn);
            // Either is a reason for the next step.
            let _ = timeout(TICK, news).await;
        }
    }

    async fn step_and_report(&self) {
        let applied_before = self.applied();
        match self.step().await {
            // The lease's own log line says so.
            Ok(()) | Err(Error::Unavailable(_)) => {}
            Err(error) => {
                let doublings = self.failed_openings.get().saturating_sub(1).min(BACKOFF_DOUBLINGS_MAX);
                self.not_before.set(Instant::now() + BACKOFF * (1 << doublings));
                let message = error.to_string();
                if self.failure.replace(Some(message.clone())).as_ref() != Some(&message) {
                    log::error!("shard {:?} is not served here: {message}", self.name);
                }
            }
        }
        if self.applied() != applied_before {
            self.cluster.wake_waiters();
        }
    }

    async fn step(&self) -> Result<(), Error> {
        let displacement = self.look_at_store(|store| Ok(store.displacement()));
        if let Ok(Some(cause)) = displacement {
            self.close().await;
            self.release().await?;
            return Err(cause.into());
        }
        let catalog = self.cluster.catalog();
        match catalog.owners.get(&self.name) {
            None => self.compete(&catalog).await,
            Some(owner) if owner.lease == self.cluster.lease.id() => self.serve().await,
            // It is a lease of this target's that has ended.
            Some(owner) if owner.address == self.cluster.address => Ok(()),
            Some(owner) => {
                if self.is_open() {
                    log::warn!(
                        "shard {:?} has gone to {}, and is being closed here",
                        self.name,
                        owner.address
                    );
                    self.close().await;
                }
                if owner.phase == Phase::Serving {
                    self.start_afresh();
                }
                Ok(())
            }
        }
    }

    /// Asks for a shard that has no owner, if this target can serve it.
    async fn compete(&self, catalog: &Catalog) -> Result<(), Error> {
        let is_registered = catalog.shards.contains_key(&self.name);
        let is_standby = self.premises.borrow().config.standby;
        if Instant::now() < self.not_before.get() || !self.cluster.is_current(catalog) || (is_standby && !is_registered)
        {
            return Ok(());
        }
        let lacks_bdevs = self
            .tenancy
            .read()
            .await
            .as_ref()
            .is_some_and(|tenancy| !tenancy.has_bdevs());
        if lacks_bdevs {
            self.close().await;
        }
        if !self.is_open() {
            let owned = catalog.owned_by(&self.cluster.address).count();
            sleep(
                DELAY_PER_SHARD
                    .mul_f64(owned as f64 + fastrand::f64() / 2.0)
                    .min(DELAY_MAX),
            )
            .await;
        }
        if let Err(error) = self.premises().check_store(catalog).await {
            // The name is another store's by now.
            if matches!(error, Error::Shard(..)) {
                self.close().await;
            }
            return Err(error);
        }
        self.ask_for_shard().await?;
        Ok(())
    }

    /// Returns whether this target owns the shard now.
    async fn ask_for_shard(&self) -> Result<bool, Unavailable> {
        let cluster = &self.cluster;
        let key = Key::Owner(&self.name);
        let record = OwnerRecord {
            address: cluster.address.clone(),
            phase: Phase::Opening,
        };
        let write = cluster.put(key, &record, Some(cluster.lease.id()));
        let won = cluster.commit(vec![cluster.condition(key, 0)], vec![write]).await?;
        Ok(won.is_some())
    }

    async fn serve(&self) -> Result<(), Error> {
        if !self.is_open() {
            if !self.cluster.is_current(&self.cluster.catalog()) {
                return Ok(());
            }
            if let Err(error) = self.open().await {
                self.failed_openings.update(|count| count.saturating_add(1));
                self.release().await?;
                return Err(error);
            }
        }
        self.tend().await
    }

    async fn open(&self) -> Result<(), Error> {
        let opened = self.premises().open().await?;
        *self.tenancy.write().await = Some(opened);
        Ok(())
    }

    /// Keeps an open store in service.
    async fn tend(&self) -> Result<(), Error> {
        if self.tenancy.read().await.as_ref().is_some_and(Tenancy::wants_remount) {
            self.tenancy.write().await.as_mut().expect("it is open").remount().await;
        }
        let tenancy = self.tenancy.read().await;
        let tenancy = tenancy.as_ref().expect("it is open");
        if tenancy.time_without_bdevs() > self.cluster.lease_time / 2 && self.can_fail_over() {
            self.release().await?;
            return Err(Error::shard(
                &self.name,
                "has lost a bdev, so another target may take it",
            ));
        }
        if !tenancy.follow_catalog().await {
            return Ok(());
        }
        tenancy.shard.admit(true);
        self.set_phase(Phase::Serving).await?;
        self.start_afresh();
        Ok(())
    }

    /// The shard is served, here or elsewhere. So at its next failover, nothing is waited for.
    fn start_afresh(&self) {
        self.failure.take();
        self.failed_openings.set(0);
        self.not_before.set(Instant::now());
    }

    fn can_fail_over(&self) -> bool {
        let catalog = self.cluster.catalog();
        let is_fenced = catalog.shards.get(&self.name).is_some_and(|record| record.is_fenced);
        is_fenced
            && catalog
                .candidates(&self.name)
                .any(|address| address != self.cluster.address)
    }

    /// The shard's owner, if that is this target under its latest lease.
    pub(super) fn own_record<'a>(&self, catalog: &'a Catalog) -> Option<&'a Leased<OwnerRecord>> {
        let owner = catalog.owners.get(&self.name)?;
        (owner.lease == self.cluster.lease.id()).then_some(owner)
    }

    /// Changes the shard's owner to what `plan` says, provided that this target is the owner.
    pub(super) async fn change_ownership(
        &self,
        plan: impl Fn(&Catalog, &Leased<OwnerRecord>) -> Plan,
    ) -> Result<(), Unavailable> {
        let plan_if_owner = |catalog: &Catalog| {
            let Some(owner) = self.own_record(catalog) else {
                return Ok::<_, Unavailable>(Plan::default());
            };
            let mut plan = plan(catalog, owner);
            plan.conditions
                .push(self.cluster.condition(Key::Owner(&self.name), owner.written));
            Ok(plan)
        };
        self.cluster.change_here(plan_if_owner).await.map(drop)
    }

    pub(super) async fn set_phase(&self, phase: Phase) -> Result<(), Unavailable> {
        let changing = self.change_ownership(|_, owner| {
            if owner.phase == phase {
                return Plan::default();
            }
            let address = owner.address.clone();
            let record = OwnerRecord { address, phase };
            self.cluster
                .put(Key::Owner(&self.name), &record, Some(owner.lease))
                .into()
        });
        changing.await
    }

    /// Leaves the shard without an owner.
    async fn release(&self) -> Result<(), Unavailable> {
        self.change_ownership(|_, _| self.cluster.delete(Key::Owner(&self.name)).into())
            .await
    }

    pub(super) async fn close(&self) {
        let tenancy = self.tenancy.write().await.take();
        if let Some(tenancy) = tenancy {
            tenancy.close().await;
        }
    }

    fn premises(&self) -> Premises<D> {
        self.premises.borrow().clone()
    }

    pub fn devices(&self) -> Vec<D> {
        self.premises.borrow().devices.clone()
    }

    /// The config that adds the shard at the next start.
    pub fn saved_config(&self) -> ShardConfig {
        let Premises { config, devices, .. } = self.premises();
        let is_memory = devices
            .iter()
            .all(|device| device.info().durability == Durability::Volatile);
        ShardConfig {
            // Only memory is blank again at the next start.
            create_if_blank: config.create_if_blank && is_memory,
            ..config
        }
    }

    pub fn is_resigning(&self) -> bool {
        self.is_resigning.get()
    }

    /// A store that is being changed counts as open.
    pub fn is_open(&self) -> bool {
        self.tenancy.try_read().is_none_or(|tenancy| tenancy.is_some())
    }

    /// The version of the catalog that the store has followed, if it serves requests.
    pub fn applied(&self) -> Option<Revision> {
        let is_owner = self.own_record(&self.cluster.catalog()).is_some();
        self.tenancy.try_read()?.as_ref().filter(|_| is_owner)?.applied()
    }

    /// What is amiss with the shard, as far as this target is concerned.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.failure.borrow().clone());
        if let Some(Some(tenancy)) = self.tenancy.try_read().as_deref() {
            warnings.extend(tenancy.problems());
        }
        warnings
    }

    fn not_open(&self) -> Error {
        Error::shard(&self.name, "is not open on this target")
    }

    pub fn look_at_store<T>(&self, look: impl FnOnce(&OpenStore<D>) -> Result<T, Error>) -> Result<T, Error> {
        match self.tenancy.try_read().as_deref() {
            Some(Some(tenancy)) => look(&tenancy.store),
            Some(None) => Err(self.not_open()),
            None => Err(Error::Remounting("it is being changed".into())),
        }
    }

    pub async fn change_store(
        &self,
        change: impl AsyncFnOnce(&mut OpenStore<D>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _turn = self.turn.lock().await;
        let mut tenancy = self.tenancy.write().await;
        change(&mut tenancy.as_mut().ok_or_else(|| self.not_open())?.store).await
    }

    /// Formats a blank device, and makes it part of the shard's store.
    pub async fn grow(&self, device: D, allow_unsafe_mirror: bool) -> Result<(), Error> {
        let catalog = self.cluster.catalog();
        if let Some(other) = catalog
            .candidates(&self.name)
            .find(|address| *address != self.cluster.address)
        {
            let advice = format!("is also on {other}, which would lack the new bdev; remove it there first");
            return Err(Error::shard(&self.name, advice));
        }
        self.change_store(async |store| store.grow(device.clone(), allow_unsafe_mirror).await)
            .await?;
        let mut premises = self.premises.borrow_mut();
        premises.config.bdev_names.push(device.info().name.clone());
        premises.devices.push(device);
        Ok(())
    }
}
