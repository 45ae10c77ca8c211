//! The bdevs that present objects of the open store.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use s3_gateway::{Gateway, PinnedObject};
use serde::{Deserialize, Serialize};

use super::within_deadline;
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
pub struct ObjectBdevs(BTreeMap<String, Presented>);

struct Presented {
    config: Config,
    object: Arc<PinnedObject<Bdev>>,
    bdev: ObjectBdev,
}

impl Presented {
    async fn delete(self) -> anyhow::Result<()> {
        // A read that outlasts the wait must not trust a pin in a store that may have been closed.
        within_deadline(self.bdev.delete())
            .await
            .inspect_err(|_| self.object.lapse())
    }
}

impl ObjectBdevs {
    /// Returns its name, as SPDK's own modules do.
    pub fn create(&mut self, app: AppThread, gateway: &Gateway<Bdev>, mut config: Config) -> anyhow::Result<String> {
        let name = config.name.clone();
        ensure!(
            (1..=NAME_BYTES_MAX).contains(&name.len()) && !name.contains('\0'),
            "a name has 1 to {NAME_BYTES_MAX} bytes"
        );
        ensure!(!Bdev::exists(app, &name), "the name {name:?} is in use by another bdev");
        let object = Arc::new(gateway.pin_object(&config.bucket, &config.key)?);
        let wanted = config.etag.replace(object.etag.clone());
        let is_wanted = wanted.is_none_or(|etag| etag.trim_matches('"') == object.etag);
        ensure!(
            is_wanted,
            "that version of {:?} no longer exists: the key has been overwritten",
            config.key
        );
        let bdev = ObjectBdev::create(
            app,
            &name,
            object.clone(),
            config.verify,
            serde_json::to_value(&config)?,
        );
        self.0.insert(
            name.clone(),
            Presented {
                config,
                object,
                bdev: bdev.context("SPDK refused the bdev")?,
            },
        );
        Ok(name)
    }

    pub async fn delete(&mut self, name: &str) -> anyhow::Result<()> {
        self.0
            .remove(name)
            .with_context(|| format!("there is no object bdev {name:?}"))?
            .delete()
            .await
    }

    pub async fn delete_all(&mut self) {
        join_all(std::mem::take(&mut self.0).into_values().map(Presented::delete)).await;
    }

    /// Call this before the store is mounted anew.
    pub fn lapse(&self) {
        self.0.values().for_each(|presented| presented.object.lapse());
    }

    /// Pins each version in the new mount, and deletes the bdevs of those that only the old one still had.
    pub async fn renew(&mut self, gateway: &Gateway<Bdev>) {
        let is_gone = |_: &String, presented: &mut Presented| matches!(gateway.renew_pin(&presented.object), Ok(false));
        let gone: Vec<_> = self.0.extract_if(.., is_gone).collect();
        for (name, presented) in gone {
            log::warn!("deleting bdev {name:?}: its object had been replaced or deleted, and the store has let it go");
            // It goes when it can.
            let _ = presented.delete().await;
        }
    }

    pub fn configs(&self) -> impl Iterator<Item = &Config> {
        self.0.values().map(|presented| &presented.config)
    }
}
