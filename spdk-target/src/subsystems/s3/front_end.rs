//! The RPC methods of S3, and the store's bdevs, which the gateway cannot open by itself.
//!
//! Invariants:
//! - `bdevs` is empty exactly while no store is open.
//! - The object bdevs are deleted before the store is closed, and lapse before it is mounted anew.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::bail;
use kantele_runtime::{Device, Remote};
use s3_gateway::{
    BucketConfig, DeviceConfig, Gateway, Grant, KeyConfig, ListenerConfig, OptionsChange, ShmListenerConfig,
    StoreConfig, UserConfig,
};
use serde::Deserialize;
use serde_json::Value;

use super::host;
use super::object_bdevs::{ObjectBdevConfig, ObjectBdevs};
use crate::spdk::{AppThread, Bdev, Purpose};
use crate::subsystems::calls::{NoParameters, methods};
use crate::subsystems::front_end::{FrontEnd, Slot, change_soon, config_call};
use crate::subsystems::workers::Settings;

pub struct S3 {
    app: AppThread,
    pub gateway: Gateway<Bdev>,
    /// The bdevs of the open store.
    bdevs: Vec<Bdev>,
    objects: ObjectBdevs,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Name {
    name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AccessKey {
    access_key: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Growth {
    bdev_name: String,
    allow_unsafe_mirror: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Address {
    address: SocketAddr,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeviceName {
    device: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Socket {
    socket: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GrantName {
    bucket: String,
    user: String,
}

methods!(S3 {
    "s3_open_store" => |this, config: StoreConfig| this.open_store(config).await,
    "s3_close_store" => |this, _: NoParameters| this.close_store().await,
    "s3_get_store" => |this, _: NoParameters| Ok(this.gateway.store_status_with_grants()?),
    "s3_grow_store" => |this, growth: Growth| this.grow_store(growth).await,
    "s3_start_scrub" => |this, _: NoParameters| Ok(this.gateway.start_scrub()?),
    "s3_stop_scrub" => |this, _: NoParameters| Ok(this.gateway.stop_scrub().await?),
    "s3_get_scrub" => |this, _: NoParameters| Ok(this.gateway.scrub_status()?),

    "s3_set_bucket" => |this, config: BucketConfig| Ok(this.gateway.set_bucket(config).await?),
    "s3_get_buckets" => |this, _: NoParameters| Ok(this.gateway.buckets(usize::MAX).await?),

    "s3_add_user" => |this, user: UserConfig| Ok(this.gateway.add_user(user).await?),
    "s3_remove_user" => |this, user: Name| Ok(this.gateway.remove_user(&user.name).await?),
    "s3_get_users" => |this, _: NoParameters| Ok(this.users_without_secrets()),
    "s3_add_key" => |this, key: KeyConfig| Ok(this.gateway.add_key(key).await?),
    "s3_remove_key" => |this, key: AccessKey| Ok(this.gateway.remove_key(&key.access_key).await?),
    "s3_get_keys" => |this, _: NoParameters| Ok(this.keys_without_secrets()),
    "s3_add_grant" => |this, grant: Grant| Ok(this.gateway.add_grant(grant).await?),
    "s3_remove_grant" => |this, grant: GrantName| Ok(this.gateway.remove_grant(&grant.bucket, &grant.user).await?),
    "s3_get_grants" => |this, _: NoParameters| Ok(this.gateway.grants()),

    "s3_add_listener" => |this, listener: ListenerConfig| Ok(this.gateway.add_listener(listener).await?),
    "s3_remove_listener" => |this, listener: Address| Ok(this.gateway.remove_listener(listener.address).await?),
    "s3_get_listeners" => |this, _: NoParameters| Ok(this.gateway.listeners()),
    "s3_reload_tls" => |this, _: NoParameters| Ok(this.gateway.reload_tls()?),

    "s3_add_shm_listener" => |this, listener: ShmListenerConfig| Ok(this.gateway.add_shm_listener(listener)?),
    "s3_remove_shm_listener" => |this, listener: Socket| Ok(this.gateway.remove_shm_listener(&listener.socket).await?),
    "s3_get_shm_listeners" => |this, _: NoParameters| Ok(this.gateway.shm_listeners()),
    "s3_add_rdma_device" => |this, device: DeviceConfig| Ok(this.gateway.add_rdma_device(device).await?),
    "s3_remove_rdma_device" => |this, name: DeviceName| Ok(this.gateway.remove_rdma_device(&name.device).await?),
    "s3_get_rdma_devices" => |this, _: NoParameters| Ok(this.gateway.rdma_devices()),

    "bdev_object_create" => |this, config: ObjectBdevConfig| this.objects.create(this.app, &this.gateway, config),
    "bdev_object_delete" => |this, bdev: Name| this.objects.delete(&bdev.name).await,

    "s3_get_stats" => |this, _: NoParameters| Ok(this.gateway.stats().await),
    "s3_set_options" => |this, change: OptionsChange| Ok(this.gateway.set_options(change).await?),
    "s3_get_options" => |this, _: NoParameters| Ok(this.gateway.options()),
});

impl S3 {
    /// Opens a bdev for the store, which is closed if someone deletes the bdev.
    fn open_bdev(&self, name: &str) -> anyhow::Result<Bdev> {
        let on_removed = || change_soon(Self::follow_removals);
        Ok(Bdev::open(self.app, name, Purpose::Own, on_removed)?)
    }

    async fn open_store(&mut self, config: StoreConfig) -> anyhow::Result<()> {
        if !self.bdevs.is_empty() {
            bail!(s3_gateway::Error::StoreOpen);
        }
        let names = &config.bdev_names;
        for (index, name) in names.iter().enumerate() {
            if names[..index].contains(name) {
                bail!("bdev {name:?} is listed twice");
            }
        }
        let mut bdevs = Vec::new();
        for name in names {
            bdevs.push(self.open_bdev(name)?);
        }
        let host = host::this_process(|| change_soon(Self::follow_trouble));
        self.gateway.open_store(config, bdevs.clone(), host).await?;
        self.bdevs = bdevs;
        Ok(())
    }

    async fn close_store(&mut self) -> anyhow::Result<()> {
        self.objects.delete_all().await;
        self.bdevs.clear();
        Ok(self.gateway.close_store().await?)
    }

    async fn grow_store(&mut self, growth: Growth) -> anyhow::Result<()> {
        let bdev = self.open_bdev(&growth.bdev_name)?;
        let allow_unsafe_mirror = growth.allow_unsafe_mirror.unwrap_or(false);
        self.gateway.grow_store(bdev.clone(), allow_unsafe_mirror).await?;
        self.bdevs.push(bdev);
        Ok(())
    }

    /// Closes the store if one of its bdevs is being deleted.
    async fn follow_removals(&mut self) -> anyhow::Result<()> {
        let Some(removed) = self.bdevs.iter().find(|bdev| bdev.is_removed()) else {
            return Ok(());
        };
        let name = &removed.info().name;
        log::error!("closing the store, whose bdev {name:?} is being removed");
        self.close_store().await
    }

    /// Closes a store that another host has taken over, or mounts anew one whose bdev has recovered.
    async fn follow_trouble(&mut self) -> anyhow::Result<()> {
        if let Some(cause) = self.gateway.store_displacement() {
            log::error!("{cause}, and is being closed here");
            return self.close_store().await;
        }
        if self.gateway.store_needs_remount() {
            self.objects.lapse();
            self.gateway.remount_store().await?;
            self.objects.renew(&self.gateway).await;
        }
        Ok(())
    }

    /// Fails with the reason why S3 cannot serve every request, if there is one. Otherwise it says how full the
    /// store is, if that is worth saying: a full store still serves reads and deletes.
    pub fn health(&self) -> anyhow::Result<Vec<String>> {
        match self.gateway.store_status() {
            Ok(store) if store.writable => Ok(store.fullness_warnings),
            Ok(store) => bail!("the store takes no writes: {}", store.warnings.join("; ")),
            Err(cause @ s3_gateway::Error::Remounting(_)) => Err(cause.into()),
            // A target that does not serve S3 needs no store.
            Err(_) if self.gateway.listeners().is_empty() => Ok(Vec::new()),
            Err(cause) => Err(cause.into()),
        }
    }

    fn users_without_secrets(&self) -> Vec<UserConfig> {
        let mut users = self.gateway.users();
        for user in &mut users {
            user.secret_key = None;
        }
        users
    }

    fn keys_without_secrets(&self) -> Vec<KeyConfig> {
        let mut keys = self.gateway.keys();
        for key in &mut keys {
            key.secret_key = None;
        }
        keys
    }
}

impl FrontEnd for S3 {
    const NAME: &CStr = c"s3";

    fn slot() -> Rc<Slot<Self>> {
        thread_local!(static SLOT: Rc<Slot<S3>> = Slot::empty());
        SLOT.with(Rc::clone)
    }

    fn cores(settings: &Settings) -> Option<&[u32]> {
        settings.s3_cores.as_deref()
    }

    fn start(app: AppThread, workers: Vec<Remote>) -> anyhow::Result<Self> {
        Ok(Self {
            app,
            gateway: Gateway::new(workers),
            bdevs: Vec::new(),
            objects: ObjectBdevs::default(),
        })
    }

    fn config(&self) -> Vec<Value> {
        let gateway = &self.gateway;
        let mut calls = vec![config_call("s3_set_options", gateway.options())];
        if let Some(store) = gateway.store_config() {
            calls.push(config_call("s3_open_store", store));
        }
        for object in self.objects.configs() {
            calls.push(config_call("bdev_object_create", object));
        }
        for user in gateway.users() {
            calls.push(config_call("s3_add_user", user));
        }
        for keys_of_user in gateway.keys().chunk_by(|left, right| left.user == right.user) {
            // The first key came with its user.
            for key in &keys_of_user[1..] {
                calls.push(config_call("s3_add_key", key));
            }
        }
        for bucket in gateway.bucket_configs() {
            calls.push(config_call("s3_set_bucket", bucket));
        }
        for grant in gateway.grants() {
            calls.push(config_call("s3_add_grant", grant));
        }
        for device in gateway.rdma_devices() {
            calls.push(config_call("s3_add_rdma_device", device));
        }
        // Listeners come last, so that the first client finds everything in place.
        for listener in gateway.shm_listeners() {
            calls.push(config_call("s3_add_shm_listener", listener));
        }
        for listener in gateway.listeners() {
            calls.push(config_call("s3_add_listener", listener));
        }
        calls
    }

    async fn stop(mut self) {
        self.objects.delete_all().await;
        self.gateway.stop().await;
    }
}
