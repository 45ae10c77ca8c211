//! What a member does for as long as it is one: it follows etcd, renews its lease, and keeps its own record true.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use event_listener::Event;
use kantele_etcd::{Follower, Update};
use kantele_runtime::{Device, since_boot, sleep, timeout};

use crate::cluster::records::{Key, TargetRecord};
use crate::cluster::{Catalog, Cluster, Plan, Unavailable, View};
use crate::state::{GatewayState, Settings};

/// A lease is renewed this often in its time. Half of the renewals can fail before it is no longer relied on.
const RENEWALS_PER_LEASE: u32 = 8;
/// A member of etcd gets this fraction of a lease for a renewal, so that there is time to try the next one.
const MEMBERS_TRIED_PER_LEASE: u32 = 6;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// The latest word from etcd's thread. Catalogs that the reactor has had no time for are skipped.
#[derive(Default)]
pub struct Inbox {
    latest: Mutex<Latest>,
    has_changed: Event,
}

#[derive(Default)]
struct Latest {
    catalog: Option<Arc<Catalog>>,
    /// Why no newer catalog comes.
    failure: Option<String>,
    /// When the failures began.
    failing_since: Option<Instant>,
}

/// Makes catalogs of etcd's updates, on etcd's thread.
pub struct CatalogMaker(pub Arc<Inbox>);

impl Follower for CatalogMaker {
    fn apply(&mut self, update: Update) -> Result<(), String> {
        let last = self.0.latest.lock().unwrap().catalog.clone().unwrap_or_default();
        let catalog = Some(Arc::new(last.updated(&update)?));
        *self.0.latest.lock().unwrap() = Latest {
            catalog,
            ..Latest::default()
        };
        self.0.has_changed.notify(usize::MAX);
        Ok(())
    }

    fn note_failure(&mut self, failure: kantele_etcd::Error) {
        let mut latest = self.0.latest.lock().unwrap();
        latest.failure = Some(failure.to_string());
        latest.failing_since.get_or_insert_with(Instant::now);
        drop(latest);
        self.0.has_changed.notify(usize::MAX);
    }
}

impl Inbox {
    pub fn failure(&self) -> Option<String> {
        self.latest.lock().unwrap().failure.clone()
    }

    fn has_failed_for(&self, time: Duration) -> bool {
        let failing_since = self.latest.lock().unwrap().failing_since;
        failing_since.is_some_and(|since| since.elapsed() > time)
    }

    pub async fn first_catalog(&self) -> Result<Arc<Catalog>, String> {
        loop {
            let changed = self.has_changed.listen();
            if let Some(catalog) = self.latest.lock().unwrap().catalog.clone() {
                return Ok(catalog);
            }
            if let Some(failure) = self.failure() {
                return Err(failure);
            }
            changed.await;
        }
    }
}

/// Lets requests see a catalog, and its users.
pub fn publish<D: Device>(state: &Arc<GatewayState<D>>, view: View) {
    let mut settings = Settings::clone(&state.settings());
    settings.users = view.catalog.users.clone();
    settings.cluster = Some(view);
    state.replace_settings(settings);
}

/// Passes each new catalog on, to requests too once the target has joined.
pub async fn follow<D: Device>(state: Arc<GatewayState<D>>, cluster: Arc<Cluster>, inbox: Arc<Inbox>) {
    loop {
        let changed = inbox.has_changed.listen();
        let latest = inbox.latest.lock().unwrap().catalog.clone();
        if let Some(catalog) = latest.filter(|latest| !Arc::ptr_eq(latest, &cluster.catalog())) {
            cluster.set_catalog(catalog);
            if state.settings().cluster.is_some() {
                publish(&state, View::latest(&cluster));
            }
        }
        changed.await;
    }
}

/// Gets the target a new lease.
pub async fn begin_lease(cluster: &Cluster) -> Result<(), Unavailable> {
    let asked = since_boot();
    let seconds = cluster.lease_time.as_secs().try_into().expect("a lease is short");
    let id = cluster.etcd.grant(seconds).await?;
    cluster.lease.extend(id, asked, cluster.lease_time);
    Ok(())
}

async fn renew_lease(cluster: &Cluster, inbox: &Inbox) -> Result<(), Unavailable> {
    // A lease vouches for the catalog. One that no longer follows etcd would let removed keys in for ever.
    if inbox.has_failed_for(cluster.lease_time / 2) {
        return Err(Unavailable::Late);
    }
    let asked = since_boot();
    let id = cluster.lease.id();
    if cluster
        .etcd
        .renew(id, cluster.lease_time / MEMBERS_TRIED_PER_LEASE)
        .await?
    {
        cluster.lease.extend(id, asked, cluster.lease_time);
        return Ok(());
    }
    cluster.lease.end();
    log::warn!("this target's lease has ended in etcd, so other targets may have taken its shards");
    begin_lease(cluster).await
}

/// Renews the lease, or gets a new one. `failure` is told why the last try has failed, if it has.
pub async fn keep_lease(cluster: Arc<Cluster>, inbox: Arc<Inbox>, failure: Rc<RefCell<Option<String>>>) {
    let mut was_lost = false;
    loop {
        sleep(cluster.lease_time / RENEWALS_PER_LEASE).await;
        let outcome = renew_lease(&cluster, &inbox)
            .await
            .map_err(|cause| inbox.failure().unwrap_or(cause.to_string()));
        let holds = cluster.lease.holds(cluster.lease.id());
        match &outcome {
            Err(cause) if !holds && !was_lost => log::error!("this target serves only caches for now: {cause}"),
            Ok(()) if holds && was_lost => log::info!("this target has a lease from etcd again"),
            _ => {}
        }
        was_lost = !holds;
        failure.replace(outcome.err());
        cluster.wake_waiters();
    }
}

/// Writes the target's record, unless etcd has it like that. Returns false if another lease still has the address.
pub async fn announce(cluster: &Cluster, record: &TargetRecord) -> Result<bool, Unavailable> {
    let lease = cluster.lease.id();
    if !cluster.lease.holds(lease) {
        return Err(Unavailable::NoLease);
    }
    let written = match cluster.catalog().targets.get(&cluster.address) {
        Some(known) if known.lease != lease => return Ok(false),
        Some(known) if **known == *record => return Ok(true),
        Some(known) => known.written,
        None => 0,
    };
    let key = Key::Target(&cluster.address);
    let writing = cluster.commit(
        vec![cluster.condition(key, written)],
        vec![cluster.put(key, record, Some(lease))],
    );
    Ok(writing.await?.is_some())
}

/// Keeps what this target has under its lease true: its own record, its marks on buckets, and the shards that it owns.
pub async fn keep_records(
    cluster: Arc<Cluster>,
    own_record: impl Fn() -> TargetRecord,
    has_steward: impl Fn(&str) -> bool,
) {
    // etcd may have been away when a deletion failed, or when a steward resigned.
    let plan_tidying = |catalog: &Catalog| -> Result<Plan, Unavailable> {
        if let Some(bucket) = cluster.abandoned_deletion(catalog) {
            return Ok(cluster.delete(Key::Deletion(bucket)).into());
        }
        let mut owned = catalog
            .owners
            .iter()
            .filter(|(_, owner)| owner.lease == cluster.lease.id());
        let Some((shard, owner)) = owned.find(|(shard, _)| !has_steward(shard)) else {
            return Ok(Plan::default());
        };
        Ok(Plan {
            conditions: vec![cluster.condition(Key::Owner(shard), owner.written)],
            writes: vec![cluster.delete(Key::Owner(shard))],
        })
    };
    loop {
        let news = cluster.news();
        // What fails here is tried again, and the lease's own failures say why.
        let _ = announce(&cluster, &own_record()).await;
        let _ = cluster.change_here(plan_tidying).await;
        let _ = timeout(RETRY_PAUSE, news).await;
    }
}
