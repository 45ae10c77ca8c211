//! Managing a target's place in a cluster: joining and leaving it, and the shards that the target is ready to own.

use std::rc::Rc;
use std::time::Duration;

use kantele_runtime::Device;

use super::cluster::{ClusterStatus, Member, Steward};
use super::error::Error;
use super::gateway::Gateway;
use super::open_store::Host;
use crate::config::{ClusterConfig, ShardConfig};

/// How long a management call waits for a shard's running requests. New ones wait for as long.
const DRAIN_TIME: Duration = Duration::from_secs(20);

impl<D: Device> Gateway<D> {
    /// Joins a cluster, and makes it if it does not exist. The cluster gets those of this target's users that it lacks.
    pub async fn join_cluster(&mut self, config: ClusterConfig) -> Result<(), Error> {
        self.require_no_cluster("and can be in only one")?;
        if self.store.is_some() {
            let advice = "a store is open; close it, join, and then give its bdevs to s3_add_shard";
            return Err(Error::Cluster(advice.into()));
        }
        self.start_workers().await?;
        self.member = Some(Member::join(self.state.clone(), config).await?);
        Ok(())
    }

    /// Gives up all shards, and leaves. The target keeps the users as they are.
    pub async fn leave_cluster(&mut self) -> Result<(), Error> {
        let member = self.member.take().ok_or(Error::NoCluster)?;
        member.resign_all(DRAIN_TIME).await;
        member.leave().await;
        Ok(())
    }

    pub fn cluster_config(&self) -> Option<ClusterConfig> {
        Some(self.member.as_ref()?.config.clone())
    }

    pub fn cluster_status(&self) -> Result<ClusterStatus, Error> {
        Ok(self.member()?.status())
    }

    /// Whether a listener has the port of this target's address in its cluster. If not, only a proxy can lead there.
    pub fn listens_at_own_address(&self) -> bool {
        let url = self
            .member
            .as_ref()
            .and_then(|member| member.cluster.address.parse::<http::Uri>().ok());
        let port = url.and_then(|url| url.port_u16());
        let listeners = self.listeners();
        listeners
            .iter()
            .any(|listener| port.is_none_or(|port| listener.address.port() == port))
    }

    /// Fails unless a shard of this name can be added.
    pub fn require_new_shard(&self, name: &str) -> Result<(), Error> {
        self.member()?.require_new_shard(name)
    }

    /// Makes this target ready to own a shard on `devices`. If the shard has no owner, it is open when this returns.
    pub async fn add_shard(&self, config: ShardConfig, devices: Vec<D>, host: fn() -> Host) -> Result<(), Error> {
        self.member()?.add_shard(config, devices, host).await
    }

    /// Gives a shard up, to another target if one is ready. With `forgets`, the cluster forgets the store of a
    /// shard that no target has.
    pub async fn remove_shard(&self, name: &str, forgets: bool) -> Result<(), Error> {
        let member = self.member()?;
        if forgets {
            return member.forget_shard(name).await;
        }
        member.remove_shard(name, DRAIN_TIME).await
    }

    /// Moves a shard to the target with this address, or to the one that is ready and owns the fewest.
    pub async fn hand_over_shard(&self, name: &str, to: Option<&str>) -> Result<(), Error> {
        self.member()?.steward(name)?.hand_over(to, DRAIN_TIME).await
    }

    /// The calls that add this target's shards again.
    pub fn shard_configs(&self) -> Vec<ShardConfig> {
        let stewards = self.member.iter().flat_map(Member::stewards);
        stewards.map(|steward| steward.saved_config()).collect()
    }

    /// The name of each shard that this target is ready to own, with its devices.
    pub fn shard_devices(&self) -> Vec<(String, Vec<D>)> {
        let stewards = self.member.iter().flat_map(Member::stewards);
        stewards
            .map(|steward| (steward.name.clone(), steward.devices()))
            .collect()
    }

    fn member(&self) -> Result<&Member<D>, Error> {
        self.member.as_ref().ok_or(Error::NoCluster)
    }

    /// `consequence` completes the message that says which cluster the target is in.
    pub(super) fn require_no_cluster(&self, consequence: &'static str) -> Result<(), Error> {
        match &self.member {
            Some(member) => Err(Error::InCluster(member.cluster.name.clone(), consequence)),
            None => Ok(()),
        }
    }

    /// The steward of the shard that a call about a store means, or `None` on a target that is in no cluster.
    pub(super) fn steward_for(&self, shard: Option<&str>) -> Result<Option<Rc<Steward<D>>>, Error> {
        match (shard, &self.member) {
            (None, None) => Ok(None),
            (None, Some(member)) => member.only_open_steward().map(Some),
            (Some(name), _) => self.member()?.steward(name).map(Some),
        }
    }
}
