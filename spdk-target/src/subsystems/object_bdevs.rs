//! The bdevs that present objects of the open store.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use s3_gateway::Gateway;
use serde::{Deserialize, Serialize};

use crate::spdk::{AppThread, Bdev, ObjectBdev};

const NAME_BYTES_MAX: usize = 255;

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    name: String,
    bucket: String,
    key: String,
    /// The version that it must be. A saved config always has it.
    etag: Option<String>,
    #[serde(default)]
    verify: bool,
}

#[derive(Default)]
pub struct ObjectBdevs(BTreeMap<String, (Config, ObjectBdev)>);

impl ObjectBdevs {
    /// Returns its name, as SPDK's own modules do.
    pub fn create(&mut self, app: AppThread, gateway: &Gateway<Bdev>, mut config: Config) -> anyhow::Result<String> {
        let name = config.name.clone();
        ensure!(
            (1..=NAME_BYTES_MAX).contains(&name.len()) && !name.contains('\0'),
            "a name has 1 to {NAME_BYTES_MAX} bytes"
        );
        ensure!(!Bdev::exists(app, &name), "the name {name:?} is in use by another bdev");
        let object = gateway.pin_object(&config.bucket, &config.key)?;
        let wanted = config.etag.replace(object.etag.clone());
        let is_wanted = wanted.is_none_or(|etag| etag.trim_matches('"') == object.etag);
        ensure!(is_wanted, "that version of {:?} no longer exists: the key has been overwritten", config.key);
        let bdev = ObjectBdev::create(app, &name, object, config.verify, serde_json::to_value(&config)?);
        self.0.insert(name.clone(), (config, bdev.context("SPDK refused the bdev")?));
        Ok(name)
    }

    pub async fn delete(&mut self, name: &str) -> anyhow::Result<()> {
        self.0.remove(name).with_context(|| format!("there is no object bdev {name:?}"))?.1.delete().await;
        Ok(())
    }

    pub async fn delete_all(&mut self) {
        join_all(std::mem::take(&mut self.0).into_values().map(|(_, bdev)| bdev.delete())).await;
    }

    pub fn configs(&self) -> impl Iterator<Item = &Config> {
        self.0.values().map(|(config, _)| config)
    }
}
