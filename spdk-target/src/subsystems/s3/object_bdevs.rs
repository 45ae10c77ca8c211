//! The bdevs that present objects of the open store.
//!
//! Invariants:
//! - A bdev presents one version of its object for all its life, and keeps that version pinned.
//! - A pin is made to lapse before its mount ends, unless its bdev has gone by then.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, bail};
use futures_util::future::join_all;
use s3_gateway::{Gateway, PinnedObject};
use serde::{Deserialize, Serialize};

use crate::spdk::{AppThread, Bdev, ObjectBdev};
use crate::subsystems::front_end::within_deadline;

const NAME_BYTES_MAX: usize = 255;

/// The parameters of `bdev_object_create`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ObjectBdevConfig {
    name: String,
    bucket: String,
    key: String,
    /// The version that the object must be. A saved config always has it.
    etag: Option<String>,
    /// Whether every read is checked against the store's checksums.
    #[serde(default)]
    verify: bool,
}

/// The object bdevs, by name.
#[derive(Default)]
pub struct ObjectBdevs(BTreeMap<String, Presented>);

struct Presented {
    config: ObjectBdevConfig,
    object: Arc<PinnedObject<Bdev>>,
    bdev: ObjectBdev,
}

impl Presented {
    async fn delete(self) -> anyhow::Result<()> {
        let outcome = within_deadline(self.bdev.delete()).await;
        if outcome.is_err() {
            // A read that outlasts the wait must not trust a pin in a store that may have been closed.
            self.object.lapse();
        }
        outcome
    }
}

impl ObjectBdevs {
    /// Presents an object as a bdev. It returns the bdev's name, as SPDK's own modules do.
    pub fn create(
        &mut self,
        app: AppThread,
        gateway: &Gateway<Bdev>,
        mut config: ObjectBdevConfig,
    ) -> anyhow::Result<String> {
        let name = config.name.clone();
        if name.is_empty() || name.len() > NAME_BYTES_MAX || name.contains('\0') {
            bail!("a name has 1 to {NAME_BYTES_MAX} bytes");
        }
        if Bdev::exists(app, &name) {
            bail!("the name {name:?} is in use by another bdev");
        }

        let object = Arc::new(gateway.pin_object(&config.bucket, &config.key)?);
        if let Some(wanted) = &config.etag
            && wanted.trim_matches('"') != object.etag
        {
            let key = &config.key;
            bail!("that version of {key:?} no longer exists: the key has been overwritten");
        }
        config.etag = Some(object.etag.clone());

        let description = serde_json::to_value(&config)?;
        let bdev = ObjectBdev::create(app, &name, object.clone(), config.verify, description)
            .context("SPDK refused the bdev")?;
        self.0.insert(name.clone(), Presented { config, object, bdev });
        Ok(name)
    }

    pub async fn delete(&mut self, name: &str) -> anyhow::Result<()> {
        let Some(presented) = self.0.remove(name) else {
            bail!("there is no object bdev {name:?}");
        };
        presented.delete().await
    }

    /// Deletes every object bdev. Those that are stuck behind a sick bdev go when they can.
    pub async fn delete_all(&mut self) {
        let all = std::mem::take(&mut self.0);
        join_all(all.into_values().map(Presented::delete)).await;
    }

    /// Stops the bdevs from relying on their pins. Call this before the store is mounted anew.
    pub fn lapse(&self) {
        for presented in self.0.values() {
            presented.object.lapse();
        }
    }

    /// Pins each version in the new mount, and deletes the bdevs of those that only the old mount still had.
    pub async fn renew(&mut self, gateway: &Gateway<Bdev>) {
        let mut gone = Vec::new();
        for (name, presented) in &self.0 {
            // After an error, the pin stays lapsed until the next mount.
            if let Ok(false) = gateway.renew_pin(&presented.object) {
                gone.push(name.clone());
            }
        }
        for name in gone {
            log::warn!("deleting bdev {name:?}: its object had been replaced or deleted, and the store has let it go");
            // A bdev that is stuck goes when it can.
            let _ = self.delete(&name).await;
        }
    }

    pub fn configs(&self) -> impl Iterator<Item = &ObjectBdevConfig> {
        self.0.values().map(|presented| &presented.config)
    }
}
