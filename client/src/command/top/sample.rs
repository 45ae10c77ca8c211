//! Asking a target for its counts.

use std::collections::BTreeMap;
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use serde::Deserialize;
use serde_json::{Value, json};

const RPC_TIMEOUT: Duration = Duration::from_secs(30);

/// A target's counts at one time, as its RPC methods give them.
pub struct Sample {
    pub time: Instant,
    pub exports: Vec<Value>,
    pub sessions: Vec<Value>,
    pub s3_stats: Value,
    /// The store's state, or the reason why there is none, such as that no store is open.
    pub store: Result<Value, String>,
    /// Present if the target is in a cluster.
    pub cluster: Option<Value>,
    /// In a cluster, the state of each shard's store that is open on the target, by the shard's name.
    pub shard_stores: BTreeMap<String, Value>,
    /// Empty if no store is open, or if the target is of a release that cannot list them.
    pub buckets: Vec<Value>,
}

/// The path of a target's RPC socket. Each call makes a connection of its own.
pub struct RpcSocket<'a>(pub &'a Path);

impl RpcSocket<'_> {
    fn call(&self, method: &str, params: Value) -> anyhow::Result<Value> {
        let unreachable = || format!("cannot reach the target at {:?}", self.0);
        let mut connection = UnixStream::connect(self.0).with_context(unreachable)?;
        connection.set_read_timeout(Some(RPC_TIMEOUT))?;
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        connection.write_all(request.to_string().as_bytes())?;

        // The target leaves the connection open, so one value is read, and not all up to the end.
        let mut reader = serde_json::Deserializer::from_reader(BufReader::new(connection));
        let response = Value::deserialize(&mut reader).with_context(unreachable)?;
        if let Some(message) = response["error"]["message"].as_str() {
            bail!("{message}");
        }
        Ok(response["result"].clone())
    }

    fn get(&self, method: &str) -> anyhow::Result<Value> {
        self.call(method, json!({}))
    }

    pub fn sample(&self) -> anyhow::Result<Sample> {
        let exports = serde_json::from_value(self.get("gusli_get_exports")?)?;
        let sessions = serde_json::from_value(self.get("gusli_get_sessions")?)?;
        let s3_stats = self.get("s3_get_stats")?;
        let store = self.get("s3_get_store").map_err(|error| error.to_string());
        let buckets = serde_json::from_value(self.get("s3_get_buckets").unwrap_or(json!([])))?;
        let cluster = self.get("s3_get_cluster").ok();
        Ok(Sample {
            shard_stores: cluster
                .as_ref()
                .map(|cluster| self.shard_stores(cluster))
                .unwrap_or_default(),
            cluster,
            time: Instant::now(),
            exports,
            sessions,
            s3_stats,
            store,
            buckets,
        })
    }

    fn shard_stores(&self, cluster: &Value) -> BTreeMap<String, Value> {
        let store_of = |shard: &Value| {
            let name = shard["name"].as_str().filter(|_| shard["is_open_here"] == true)?;
            Some((name.to_owned(), self.call("s3_get_store", json!({"shard": name})).ok()?))
        };
        cluster["shards"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(store_of)
            .collect()
    }

    /// Ends the Gusli session with this id.
    pub fn end_session(&self, id: u64) -> anyhow::Result<()> {
        self.call("gusli_end_session", json!({"id": id}))?;
        Ok(())
    }
}
