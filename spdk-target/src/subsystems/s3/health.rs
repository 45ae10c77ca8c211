//! Whether S3 can serve every request, for `/health`.

use anyhow::bail;
use s3_gateway::{ClusterStatus, Error, ShardState};

use super::front_end::S3;

impl S3 {
    /// Fails with the reason why S3 cannot serve every request, if there is one. Otherwise it gives the warnings that are
    /// worth giving: a full store still serves reads and deletes.
    pub fn health(&self) -> anyhow::Result<Vec<String>> {
        match self.gateway.cluster_status() {
            Ok(cluster) => self.health_in(&cluster),
            Err(_) => self.health_of_store(None),
        }
    }

    fn health_of_store(&self, shard: Option<&str>) -> anyhow::Result<Vec<String>> {
        match self.gateway.store_status(shard) {
            Ok(store) if store.writable => Ok(store.fullness_warnings),
            Ok(store) => bail!("the store takes no writes: {}", store.warnings.join("; ")),
            Err(cause @ Error::Remounting(_)) => Err(cause.into()),
            // A target that does not serve S3 needs no store.
            Err(_) if self.gateway.listeners().is_empty() => Ok(Vec::new()),
            Err(cause) => Err(cause.into()),
        }
    }

    /// Another target's shard is only a warning, or a load balancer would drop every target for it.
    fn health_in(&self, cluster: &ClusterStatus) -> anyhow::Result<Vec<String>> {
        if !cluster.has_lease {
            let cause = cluster.etcd_error.as_deref().unwrap_or("it is getting a new one");
            bail!("this target has no lease from etcd, and serves only caches: {cause}");
        }
        let mut warnings = Vec::new();
        if !self.gateway.listens_at_own_address() {
            warnings.push(format!(
                "no listener has the port of {}, where the others look for this target",
                cluster.address
            ));
        }
        for shard in &cluster.shards {
            let about_shard = |text: &String| format!("shard {:?}: {text}", shard.name);
            if matches!(shard.state, ShardState::Down | ShardState::Opening) {
                warnings.push(format!("shard {:?} is down", shard.name));
            }
            warnings.extend(shard.warnings.iter().map(about_shard));
            if shard.is_open_here {
                match self.health_of_store(Some(&shard.name)) {
                    Ok(of_store) => warnings.extend(of_store.iter().map(about_shard)),
                    Err(cause) => bail!(about_shard(&cause.to_string())),
                }
            }
        }
        Ok(warnings)
    }
}
