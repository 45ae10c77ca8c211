//! Joining a cluster, adding and removing shards, and leaving.
//!
//! Invariants:
//! - Requests see the cluster from the end of a join that has succeeded, until the target leaves.
//! - A steward's task is dropped only after the steward has resigned, or before it has opened anything.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use kantele_etcd::{Condition, Etcd, Write};
use kantele_runtime::{Device, Helper, Task, spawn, timeout};

use super::duties::{self, CatalogMaker, Inbox};
use super::settings;
use super::steward::Steward;
use crate::cluster::records::{FORMAT, Identity, Key, TargetRecord, USERS_BYTES_MAX};
use crate::cluster::{Catalog, Cluster, Plan, Unavailable, View};
use crate::config::{ClusterConfig, ShardConfig};
use crate::control::error::Error;
use crate::control::open_store::{Host, random_id};
use crate::http::Dialler;
use crate::protocol::auth::{UserError, Users};
use crate::state::{GatewayState, Settings, Worker};

/// etcd ends a lease a little after its time.
const EXPIRY_MARGIN: Duration = Duration::from_secs(2);
/// How long a target that leaves tries to end its lease. The lease ends by itself too.
const REVOKE_TIME_MAX: Duration = Duration::from_secs(2);

/// By the shards' names, each with the task that it runs in.
type Stewards<D> = RefCell<BTreeMap<String, (Rc<Steward<D>>, Task<()>)>>;

pub struct Member<D: Device> {
    pub config: ClusterConfig,
    pub cluster: Arc<Cluster>,
    pub(super) state: Arc<GatewayState<D>>,
    stewards: Rc<Stewards<D>>,
    /// The shard whose steward is taking its first step, and is not among the others yet.
    starting: Rc<RefCell<Option<String>>>,
    inbox: Arc<Inbox>,
    lease_failure: Rc<RefCell<Option<String>>>,
    duties: Vec<Task<()>>,
}

/// Makes the cluster, unless it exists. It is also the first test of whether etcd can be used.
async fn found(etcd: &Etcd, prefix: &str) -> Result<(), Error> {
    let identity = Identity {
        format: FORMAT,
        secret: hex::encode([random_id()?, random_id()?].concat()),
    };
    let key = Key::Identity.under(prefix);
    let is_absent = Condition {
        key: key.clone(),
        written: 0,
    };
    let value = serde_json::to_vec(&identity).expect("records are plain values");
    let founding = etcd.commit(
        vec![is_absent],
        vec![Write::Put {
            key,
            value,
            lease: None,
        }],
    );
    founding.await.map_err(Unavailable::from)?;
    Ok(())
}

impl<D: Device> Member<D> {
    pub async fn join(state: Arc<GatewayState<D>>, config: ClusterConfig) -> Result<Self, Error> {
        settings::check_name("cluster", &config.cluster)?;
        let address = settings::plain_url("address", &config.address)?;
        let lease_time = settings::lease_time(&config)?;
        let no_thread = |cause| Error::Cluster(format!("cannot start a thread: {cause}"));
        let resolver = Helper::new("resolver").map_err(no_thread)?;
        let dialler = Dialler::new(config.address_ca_cert.as_deref(), resolver)?;
        let etcd = Etcd::start(settings::etcd_access(&config)?).map_err(no_thread)?;

        let prefix = Cluster::prefix_of(&config.cluster);
        found(&etcd, &prefix).await?;
        let inbox = Arc::new(Inbox::default());
        etcd.follow(prefix, CatalogMaker(inbox.clone()));
        let catalog = inbox.first_catalog().await.map_err(Error::Cluster)?;
        let cluster = Arc::new(Cluster::new(
            config.cluster.clone(),
            address,
            lease_time,
            etcd,
            dialler,
            catalog,
        ));
        duties::begin_lease(&cluster).await?;

        let lease_failure = Rc::<RefCell<_>>::default();
        let mut member = Self {
            duties: vec![
                spawn(duties::follow(state.clone(), cluster.clone(), inbox.clone())),
                spawn(duties::keep_lease(
                    cluster.clone(),
                    inbox.clone(),
                    lease_failure.clone(),
                )),
            ],
            config,
            cluster,
            state,
            stewards: Rc::default(),
            starting: Rc::default(),
            inbox,
            lease_failure,
        };
        if let Err(error) = member.enter().await {
            member.leave().await;
            return Err(error);
        }
        Ok(member)
    }

    async fn enter(&mut self) -> Result<(), Error> {
        self.claim_address().await?;
        let cluster = self.cluster.clone();
        let stewards = self.stewards.clone();
        let own_record = move || own_record(&cluster.catalog(), &stewards);
        let stewards = self.stewards.clone();
        let starting = self.starting.clone();
        let has_steward =
            move |shard: &str| stewards.borrow().contains_key(shard) || starting.borrow().as_deref() == Some(shard);
        self.duties.push(spawn(duties::keep_records(
            self.cluster.clone(),
            own_record,
            has_steward,
        )));

        let own_users = self.state.settings().users.clone();
        let merging = self.cluster.change(|catalog| {
            let merged = catalog.users_record.over(&own_users).to_users()?;
            self.plan_users(catalog, &merged)
        });
        merging.await?;
        duties::publish(&self.state, View::latest(&self.cluster));
        log::info!(
            "this target is in cluster {:?}, as {}",
            self.cluster.name,
            self.cluster.address
        );
        Ok(())
    }

    /// After a crash, the address is still that of the target's last lease.
    async fn claim_address(&self) -> Result<(), Error> {
        let cluster = &self.cluster;
        let address = &cluster.address;
        let is_free = |catalog: &Catalog| !catalog.targets.contains_key(address);
        if !is_free(&cluster.catalog()) {
            log::info!("waiting for the end of the last lease of {address}");
            cluster.wait_for(cluster.lease_time + EXPIRY_MARGIN, is_free).await;
        }
        if !duties::announce(cluster, &TargetRecord::default()).await? {
            return Err(Error::Cluster(format!("another live target has the address {address}")));
        }
        Ok(())
    }

    /// Ends the target's lease and its duties. Its stewards must have resigned.
    pub async fn leave(self) {
        assert!(self.stewards.borrow().is_empty());
        for duty in self.duties {
            duty.cancel().await;
        }
        let mut settings = Settings::clone(&self.state.settings());
        settings.cluster = None;
        self.state.replace_settings(settings);
        let cluster = self.cluster;
        cluster.lease.end();
        let _ = timeout(REVOKE_TIME_MAX, cluster.etcd.revoke(cluster.lease.id())).await;
        let close_links = async |worker: Rc<Worker<D>>| worker.peers.close_idle_links();
        self.state.on_each_worker(close_links).await;
    }

    /// Why etcd cannot be used, if it cannot.
    pub(super) fn etcd_failure(&self) -> Option<String> {
        self.inbox.failure().or_else(|| self.lease_failure.borrow().clone())
    }

    pub async fn change_users(&self, change: impl Fn(&mut Users) -> Result<(), UserError>) -> Result<(), Error> {
        let changing = self.cluster.change(|catalog| {
            let mut users = Users::clone(&catalog.users);
            change(&mut users)?;
            self.plan_users(catalog, &users)
        });
        changing.await
    }

    fn plan_users(&self, catalog: &Catalog, users: &Users) -> Result<Plan, Error> {
        let record = catalog.users_record.with_change(&catalog.users, users);
        if record == *catalog.users_record {
            return Ok(Plan::default());
        }
        match self.cluster.put(Key::Users, &record, None) {
            Write::Put { value, .. } if value.len() > USERS_BYTES_MAX => Err(Error::Cluster(format!(
                "a cluster's users, keys and grants may take {USERS_BYTES_MAX} bytes in etcd"
            ))),
            write => Ok(write.into()),
        }
    }

    pub fn stewards(&self) -> Vec<Rc<Steward<D>>> {
        self.stewards
            .borrow()
            .values()
            .map(|(steward, _)| steward.clone())
            .collect()
    }

    pub fn steward(&self, name: &str) -> Result<Rc<Steward<D>>, Error> {
        let steward = self.stewards.borrow().get(name).map(|(steward, _)| steward.clone());
        steward.ok_or_else(|| Error::shard(name, "has not been added to this target"))
    }

    pub fn only_open_steward(&self) -> Result<Rc<Steward<D>>, Error> {
        let mut open = self.stewards();
        open.retain(|steward| steward.is_open());
        match open.as_slice() {
            [] => Err(Error::NoStore),
            [only] => Ok(only.clone()),
            _ => Err(Error::Cluster("several shards are open here; name one as shard".into())),
        }
    }

    pub fn require_new_shard(&self, name: &str) -> Result<(), Error> {
        settings::check_name("name", name)?;
        if self.steward(name).is_ok() {
            return Err(Error::shard(name, "has already been added to this target"));
        }
        Ok(())
    }

    pub async fn add_shard(&self, config: ShardConfig, devices: Vec<D>, host: fn() -> Host) -> Result<(), Error> {
        let name = config.name.clone();
        self.require_new_shard(&name)?;
        self.starting.replace(Some(name.clone()));
        let started = Steward::start(self.state.clone(), self.cluster.clone(), config, devices, host).await;
        self.starting.take();
        let steward = started?;
        let running = spawn(steward.clone().run());
        self.stewards.borrow_mut().insert(name.clone(), (steward, running));

        // From then on, a bucket that is made anywhere has the shard, and its owner can hand it to this target.
        let cluster = &self.cluster;
        cluster.wake_waiters();
        let is_listed = |now: &Catalog| now.candidates(&name).any(|address| address == cluster.address);
        cluster.wait_for(cluster.lease_time, is_listed).await;
        cluster.wait_for_all_targets(cluster.catalog().version).await;
        Ok(())
    }

    pub async fn remove_shard(&self, name: &str, drain_time: Duration) -> Result<(), Error> {
        self.steward(name)?.resign(drain_time).await;
        self.stewards.borrow_mut().remove(name);
        Ok(())
    }

    pub async fn resign_all(&self, drain_time: Duration) {
        join_all(self.stewards().iter().map(|steward| steward.resign(drain_time))).await;
        self.stewards.take();
    }

    /// Removes the record of a shard's store, so that another store can take its name.
    pub async fn forget_shard(&self, name: &str) -> Result<(), Error> {
        let cluster = &self.cluster;
        let forgetting = cluster.change(|catalog| {
            if !catalog.shards.contains_key(name) && !catalog.awaited_shards.contains(name) {
                return Err(Error::shard(name, "is not known to the cluster"));
            }
            if let Some(address) = catalog.candidates(name).next() {
                let advice = "remove it there first, or wait for that target's lease to end if it has died";
                return Err(Error::shard(name, format!("is still on {address}; {advice}")));
            }
            Ok(Plan {
                conditions: vec![cluster.condition(Key::Owner(name), 0)],
                writes: vec![
                    cluster.delete(Key::Shard(name)),
                    cluster.put(Key::Forgotten(name), &(), None),
                ],
            })
        });
        forgetting.await
    }
}

fn own_record<D: Device>(catalog: &Catalog, stewards: &Stewards<D>) -> TargetRecord {
    let stewards = stewards.borrow();
    let stewards = || stewards.values().map(|(steward, _)| steward);
    let ready = stewards().filter(|steward| !steward.is_resigning());
    TargetRecord {
        shards: ready.map(|steward| steward.name.clone()).collect(),
        applied: stewards()
            .filter_map(|steward| steward.applied())
            .fold(catalog.version, i64::min),
    }
}
