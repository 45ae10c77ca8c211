//! Giving a shard to another target on purpose.
//!
//! 1. The shard is marked as moving, and new requests wait.
//! 2. When the running ones have ended, the store is closed. So its next owner needs no fence, and waits for no lease.
//! 3. One write gives the shard to that owner's lease. The requests that wait follow it there, and wait for its mount.
//!
//! Invariants:
//! - The shard has an owner throughout, so its caches keep their keys.
//! - A shard is given only to a target whose record, as etcd has it then, says that it is ready for the shard.

use std::time::Duration;

use kantele_runtime::Device;

use super::settings::plain_url;
use super::steward::Steward;
use crate::cluster::records::{Key, OwnerRecord, Phase};
use crate::cluster::{Catalog, Plan, Unavailable};
use crate::control::error::Error;

/// How long the old owner waits to see the shard served again. A target that stops has 30 s for everything.
const ARRIVAL_TIME_MAX: Duration = Duration::from_secs(15);
/// How long a target that resigns waits for etcd to know that.
const UNLIST_TIME_MAX: Duration = Duration::from_secs(2);

impl<D: Device> Steward<D> {
    /// Moves the shard, and stays ready to own it. If a request runs for longer than `drain_time`, the shard stays.
    pub async fn hand_over(&self, to: Option<&str>, drain_time: Duration) -> Result<(), Error> {
        let to = to.map(|to| plain_url("to", to)).transpose()?;
        let to = to.as_deref();
        let refuse = |predicate: String| Err(Error::shard(&self.name, predicate));
        let turn = self.turn.lock().await;
        let catalog = self.cluster.catalog();
        if self.own_record(&catalog).is_none() || !self.is_open() {
            return refuse("is not served by this target; call its owner".into());
        }
        if self.successor(&catalog, to).is_none() {
            let whom = to.unwrap_or("any other live target");
            return refuse(format!("cannot move, since it has not been added to {whom}"));
        }

        self.set_phase(Phase::Moving).await?;
        if !self.drain(drain_time).await {
            // The next step lets requests in again.
            self.cluster.wake_waiters();
            return refuse(format!(
                "stays here, since a request to it has been running for over {drain_time:?}"
            ));
        }
        self.close().await;
        self.pass_on(to).await?;
        drop(turn);

        match self.until_arrived().await {
            Some(Phase::Serving) => Ok(()),
            Some(Phase::Moving) => refuse("has moved, and its new owner is still opening it".into()),
            Some(Phase::Opening) | None => refuse("could not be opened by its new owner, whose log says why".into()),
        }
    }

    /// Gives the shard up for good: to another target if one is ready, and else to nobody.
    pub async fn resign(&self, drain_time: Duration) {
        let cluster = &self.cluster;
        self.is_resigning.set(true);
        cluster.wake_waiters();
        let _turn = self.turn.lock().await;
        let has_etcd = cluster.is_current(&cluster.catalog());
        if has_etcd {
            // From then on, no other target can give the shard to this one.
            let is_unlisted = |now: &Catalog| now.candidates(&self.name).all(|address| address != cluster.address);
            cluster.wait_for(UNLIST_TIME_MAX, is_unlisted).await;
        }
        let catalog = cluster.catalog();
        let is_moving = has_etcd && self.own_record(&catalog).is_some() && self.successor(&catalog, None).is_some();
        let mut outcome = if is_moving {
            self.set_phase(Phase::Moving).await
        } else {
            Ok(())
        };
        if !self.drain(drain_time).await {
            log::warn!(
                "shard {:?} is being closed, and its last requests are cut short",
                self.name
            );
        }
        self.close().await;
        if has_etcd && outcome.is_ok() {
            outcome = self.pass_on(None).await;
        }
        match outcome {
            Ok(()) if is_moving => drop(self.until_arrived().await),
            Ok(()) => {}
            Err(cause) => log::warn!("shard {:?} is closed, and etcd will be told later: {cause}", self.name),
        }
    }

    /// Keeps new requests out, and returns whether the running ones have ended in time.
    async fn drain(&self, time_max: Duration) -> bool {
        match &*self.tenancy.read().await {
            Some(tenancy) => tenancy.drain(time_max).await,
            None => true,
        }
    }

    /// The address of the target that is to get the shard: the one that is wanted, or the one that owns the fewest.
    fn successor<'a>(&'a self, catalog: &'a Catalog, wanted: Option<&str>) -> Option<&'a str> {
        let others = catalog
            .candidates(&self.name)
            .filter(|address| *address != self.cluster.address);
        let allowed = others.filter(|address| wanted.is_none_or(|wanted| wanted == *address));
        allowed.min_by_key(|address| catalog.owned_by(address).count())
    }

    /// Gives a shard whose store is closed to its successor. If there is none any more, the shard is left without an owner.
    async fn pass_on(&self, wanted: Option<&str>) -> Result<(), Unavailable> {
        let cluster = &self.cluster;
        let key = Key::Owner(&self.name);
        let passing = self.change_ownership(|catalog, _| {
            let Some(address) = self.successor(catalog, wanted) else {
                return cluster.delete(key).into();
            };
            let target = &catalog.targets[address];
            let record = OwnerRecord {
                address: address.into(),
                phase: Phase::Moving,
            };
            Plan {
                conditions: vec![cluster.condition(Key::Target(address), target.written)],
                writes: vec![cluster.put(key, &record, Some(target.lease))],
            }
        });
        passing.await
    }

    /// Waits for the end of the move, and for all targets to know of it. Returns the shard's phase then.
    async fn until_arrived(&self) -> Option<Phase> {
        let cluster = &self.cluster;
        let phase_in = |catalog: &Catalog| catalog.owners.get(&self.name).map(|owner| owner.phase);
        cluster
            .wait_for(ARRIVAL_TIME_MAX, |now| phase_in(now) != Some(Phase::Moving))
            .await;
        let catalog = cluster.catalog();
        if let Some(owner) = catalog
            .owners
            .get(&self.name)
            .filter(|owner| owner.phase == Phase::Serving)
        {
            log::info!("shard {:?} has moved to {}", self.name, owner.address);
            cluster.wait_for_all_targets(catalog.version).await;
        }
        phase_in(&catalog)
    }
}
