//! What the operator is told about a cluster.

use std::collections::BTreeSet;

use kantele_runtime::Device;
use serde::Serialize;

use super::member::Member;
use super::tenancy::NO_FAILOVER;
use crate::cluster::Catalog;
use crate::cluster::records::Phase;

/// The answer to `s3_get_cluster`.
#[derive(Serialize)]
pub struct ClusterStatus {
    pub cluster: String,
    /// This target's.
    pub address: String,
    /// Without one, this target serves only caches, and the rest of this answer may be out of date.
    pub has_lease: bool,
    /// Why etcd cannot be used, if it cannot.
    pub etcd_error: Option<String>,
    /// The addresses of the live targets.
    pub targets: Vec<String>,
    pub shards: Vec<ShardStatus>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ShardState {
    Serving,
    Moving,
    Opening,
    Down,
}

/// One entry in the answer to `s3_get_shards`.
#[derive(Serialize)]
pub struct ShardStatus {
    pub name: String,
    pub state: ShardState,
    pub owner: Option<String>,
    /// The live targets that the shard has been added to.
    pub targets: Vec<String>,
    /// Whether another target would take the shard if its owner fell silent now.
    pub fails_over: bool,
    /// Absent until the shard has been opened once.
    pub store_id: Option<String>,
    /// Whether this target has the store open.
    pub is_open_here: bool,
    pub warnings: Vec<String>,
}

impl<D: Device> Member<D> {
    pub fn status(&self) -> ClusterStatus {
        let catalog = self.cluster.catalog();
        let mut names: BTreeSet<&String> = catalog.shards.keys().collect();
        names.extend(catalog.targets.values().flat_map(|target| &target.shards));
        // After the loss of etcd, a bucket may name shards that have not come back yet.
        let of_buckets = catalog.buckets.values().filter(|bucket| !bucket.is_cache);
        names.extend(of_buckets.flat_map(|bucket| &bucket.shards).map(|name| &name.text));
        ClusterStatus {
            cluster: self.cluster.name.clone(),
            address: self.cluster.address.clone(),
            has_lease: self.cluster.is_current(&catalog),
            etcd_error: self.etcd_failure(),
            targets: catalog.targets.keys().cloned().collect(),
            shards: names
                .into_iter()
                .map(|name| self.shard_status(&catalog, name))
                .collect(),
        }
    }

    fn shard_status(&self, catalog: &Catalog, name: &str) -> ShardStatus {
        let owner = catalog.owners.get(name);
        let record = catalog.shards.get(name);
        let steward = self.steward(name).ok();
        let targets: Vec<String> = catalog.candidates(name).map(str::to_owned).collect();
        let has_standby = targets
            .iter()
            .any(|address| owner.is_none_or(|owner| owner.address != *address));
        let is_fenced = record.is_some_and(|record| record.is_fenced);

        let mut warnings = steward.as_ref().map(|steward| steward.warnings()).unwrap_or_default();
        if record.is_some() && !is_fenced && targets.len() > 1 {
            warnings.push(format!("it {NO_FAILOVER}"));
        }
        ShardStatus {
            name: name.into(),
            state: match owner.map(|owner| owner.phase) {
                Some(Phase::Serving) => ShardState::Serving,
                Some(Phase::Moving) => ShardState::Moving,
                Some(Phase::Opening) => ShardState::Opening,
                None => ShardState::Down,
            },
            owner: owner.map(|owner| owner.address.clone()),
            fails_over: is_fenced && has_standby,
            targets,
            store_id: record.map(|record| record.store_id.clone()),
            is_open_here: steward.is_some_and(|steward| steward.is_open()),
            warnings,
        }
    }
}
