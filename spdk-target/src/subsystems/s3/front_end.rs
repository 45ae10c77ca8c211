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
    BucketConfig, ClusterConfig, DeviceConfig, Gateway, Grant, KeyConfig, ListenerConfig, OptionsChange, ShardConfig,
    ShmListenerConfig, StoreConfig, UserConfig,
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
    /// The bdevs of the open store. The gateway keeps those of shards.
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
    shard: Option<String>,
    bdev_name: String,
    allow_unsafe_mirror: Option<bool>,
}

/// The store that a call is about, in a cluster.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Which {
    shard: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Removal {
    name: String,
    #[serde(default)]
    forget: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Handover {
    name: String,
    to: Option<String>,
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
    "s3_get_store" => |this, which: Which| Ok(this.gateway.store_status_with_grants(which.shard.as_deref())?),
    "s3_grow_store" => |this, growth: Growth| this.grow_store(growth).await,
    "s3_start_scrub" => |this, which: Which| Ok(this.gateway.start_scrub(which.shard.as_deref()).await?),
    "s3_stop_scrub" => |this, which: Which| Ok(this.gateway.stop_scrub(which.shard.as_deref()).await?),
    "s3_get_scrub" => |this, which: Which| Ok(this.gateway.scrub_status(which.shard.as_deref())?),

    "s3_join_cluster" => |this, config: ClusterConfig| Ok(this.gateway.join_cluster(config).await?),
    "s3_leave_cluster" => |this, _: NoParameters| Ok(this.gateway.leave_cluster().await?),
    "s3_get_cluster" => |this, _: NoParameters| Ok(this.gateway.cluster_status()?),
    "s3_add_shard" => |this, config: ShardConfig| this.add_shard(config).await,
    "s3_remove_shard" => |this, shard: Removal| Ok(this.gateway.remove_shard(&shard.name, shard.forget).await?),
    "s3_get_shards" => |this, _: NoParameters| Ok(this.gateway.cluster_status()?.shards),
    "s3_hand_over_shard" => |this, shard: Handover| {
        Ok(this.gateway.hand_over_shard(&shard.name, shard.to.as_deref()).await?)
    },

    "s3_set_bucket" => |this, config: BucketConfig| Ok(this.gateway.set_bucket(config).await?),
    "s3_get_buckets" => |this, _: NoParameters| Ok(this.gateway.buckets().await?),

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

    fn open_bdevs(&self, names: &[String]) -> anyhow::Result<Vec<Bdev>> {
        for (index, name) in names.iter().enumerate() {
            if names[..index].contains(name) {
                bail!("bdev {name:?} is listed twice");
            }
        }
        names.iter().map(|name| self.open_bdev(name)).collect()
    }

    async fn add_shard(&mut self, config: ShardConfig) -> anyhow::Result<()> {
        self.gateway.require_new_shard(&config.name)?;
        let bdevs = self.open_bdevs(&config.bdev_names)?;
        // A shard's steward looks after its troubles.
        Ok(self
            .gateway
            .add_shard(config, bdevs, || host::this_process(|| {}))
            .await?)
    }

    async fn open_store(&mut self, config: StoreConfig) -> anyhow::Result<()> {
        if !self.bdevs.is_empty() {
            bail!(s3_gateway::Error::StoreOpen);
        }
        let bdevs = self.open_bdevs(&config.bdev_names)?;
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
        let shard = growth.shard.as_deref();
        self.gateway
            .grow_store(shard, bdev.clone(), allow_unsafe_mirror)
            .await?;
        if !self.bdevs.is_empty() {
            self.bdevs.push(bdev);
        }
        Ok(())
    }

    /// Closes a store, or removes a shard, if one of its bdevs is being deleted.
    async fn follow_removals(&mut self) -> anyhow::Result<()> {
        for (shard, bdevs) in self.gateway.shard_devices() {
            if let Some(removed) = bdevs.iter().find(|bdev| bdev.is_removed()) {
                log::error!(
                    "removing shard {shard:?}, whose bdev {:?} is being removed",
                    removed.info().name
                );
                self.gateway.remove_shard(&shard, false).await?;
            }
        }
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

    /// The calls that would make the users again, with their keys, buckets and grants.
    fn user_calls(&self) -> Vec<Value> {
        let gateway = &self.gateway;
        let mut calls = Vec::new();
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
        calls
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
        let cluster = gateway.cluster_config();
        // A cluster keeps its users itself.
        if cluster.is_none() {
            calls.extend(self.user_calls());
        }
        calls.extend(cluster.map(|cluster| config_call("s3_join_cluster", cluster)));
        for shard in gateway.shard_configs() {
            calls.push(config_call("s3_add_shard", shard));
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
