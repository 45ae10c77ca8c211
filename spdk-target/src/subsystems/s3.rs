//! The `s3` subsystem.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::rc::Rc;

use kantele_runtime::{Device, Remote, spawn};
use s3_gateway::{
    DeviceConfig, Gateway, Grant, ListenerConfig, OptionsChange, ShmListenerConfig, StoreConfig, UserConfig,
};
use serde::Deserialize;
use serde_json::Value;

use super::object_bdevs::{self, ObjectBdevs};
use super::{FrontEnd, NoParameters, State, call_entry, host, methods, workers};
use crate::spdk::{AppThread, Bdev, Purpose};

pub struct S3 {
    app: AppThread,
    pub gateway: Gateway<Bdev>,
    /// The open store's.
    bdevs: Vec<Bdev>,
    objects: ObjectBdevs,
}

macro_rules! parameters {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {
        $(#[derive(Deserialize)] #[serde(deny_unknown_fields)] struct $name { $($field: $type),* })*
    };
}

parameters! {
    Name { name: String }
    Growth { bdev_name: String, allow_unsafe_mirror: Option<bool> }
    Address { address: SocketAddr }
    DeviceName { device: String }
    Socket { socket: std::path::PathBuf }
    GrantName { bucket: String, user: String }
}

methods!(S3 {
    "s3_open_store" => |this, config: StoreConfig| this.open_store(config).await,
    "s3_close_store" => |this, _: NoParameters| this.close_store().await,
    "s3_get_store" => |this, _: NoParameters| Ok(this.gateway.store_status()?),
    "s3_grow_store" => |this, growth: Growth| this.grow_store(growth).await,
    "s3_start_scrub" => |this, _: NoParameters| Ok(this.gateway.start_scrub()?),
    "s3_stop_scrub" => |this, _: NoParameters| Ok(this.gateway.stop_scrub().await?),
    "s3_get_scrub" => |this, _: NoParameters| Ok(this.gateway.scrub_status()?),

    "s3_add_user" => |this, user: UserConfig| Ok(this.gateway.add_user(user)?),
    "s3_remove_user" => |this, user: Name| Ok(this.gateway.remove_user(&user.name)?),
    "s3_get_users" => |this, _: NoParameters| Ok(this.users_without_secrets()),
    "s3_add_grant" => |this, grant: Grant| Ok(this.gateway.add_grant(grant)?),
    "s3_remove_grant" => |this, grant: GrantName| Ok(this.gateway.remove_grant(&grant.bucket, &grant.user)?),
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

    "bdev_object_create" => |this, config: object_bdevs::Config| this.objects.create(this.app, &this.gateway, config),
    "bdev_object_delete" => |this, bdev: Name| this.objects.delete(&bdev.name).await,
    "s3_get_stats" => |this, _: NoParameters| Ok(this.gateway.stats().await),
    "s3_set_options" => |this, change: OptionsChange| Ok(this.gateway.set_options(change)?),
    "s3_get_options" => |this, _: NoParameters| Ok(this.gateway.options()),
});

impl S3 {
    fn open_bdev(&self, name: &str, purpose: Purpose) -> anyhow::Result<Bdev> {
        Ok(Bdev::open(self.app, name, purpose, || {
            spawn(super::with(Self::follow_removals)).detach()
        })?)
    }

    async fn open_store(&mut self, config: StoreConfig) -> anyhow::Result<()> {
        let names = &config.bdev_names;
        anyhow::ensure!(self.bdevs.is_empty(), s3_gateway::Error::StoreOpen);
        if let Some(name) = names
            .iter()
            .enumerate()
            .find_map(|(index, name)| names[..index].contains(name).then_some(name))
        {
            anyhow::bail!("bdev {name:?} is listed twice");
        }
        let bdevs = names
            .iter()
            .map(|name| self.open_bdev(name, Purpose::Own))
            .collect::<Result<Vec<_>, _>>()?;
        let host = host::this_process(|| spawn(super::with(Self::follow_trouble)).detach());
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
        let bdev = self.open_bdev(&growth.bdev_name, Purpose::Own)?;
        self.gateway
            .grow_store(bdev.clone(), growth.allow_unsafe_mirror.unwrap_or(false))
            .await?;
        self.bdevs.push(bdev);
        Ok(())
    }

    async fn follow_removals(&mut self) -> anyhow::Result<()> {
        let Some(removed) = self.bdevs.iter().find(|bdev| bdev.is_removed()) else {
            return Ok(());
        };
        log::error!(
            "closing the store, whose bdev {:?} is being removed",
            removed.info().name
        );
        self.close_store().await
    }

    async fn follow_trouble(&mut self) -> anyhow::Result<()> {
        if let Some(cause) = self.gateway.store_displacement() {
            log::error!("{cause}, and is being closed here");
            return self.close_store().await;
        } else if self.gateway.store_needs_remount() {
            self.objects.lapse();
            self.gateway.remount_store().await?;
            self.objects.renew(&self.gateway).await;
        }
        Ok(())
    }

    pub fn health(&self) -> anyhow::Result<()> {
        match self.gateway.store_status() {
            Ok(store) if !store.writable => anyhow::bail!("the store takes no writes: {}", store.warnings.join("; ")),
            Err(cause @ s3_gateway::Error::Remounting(_)) => Err(cause.into()),
            Err(cause) if !self.gateway.listeners().is_empty() => Err(cause.into()),
            _ => Ok(()),
        }
    }

    fn users_without_secrets(&self) -> Vec<UserConfig> {
        self.gateway
            .users()
            .into_iter()
            .map(|user| UserConfig {
                secret_key: None,
                ..user
            })
            .collect()
    }
}

impl FrontEnd for S3 {
    const NAME: &CStr = c"s3";

    fn state() -> Rc<State<Self>> {
        thread_local!(static STATE: Rc<State<S3>> = Rc::default());
        STATE.with(Rc::clone)
    }

    fn cores(settings: &workers::Settings) -> Option<&[u32]> {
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

    /// Listeners come last, so that the first client finds everything in place.
    fn config(&self) -> Vec<Value> {
        let gateway = &self.gateway;
        let mut calls = vec![call_entry("s3_set_options", gateway.options())];
        calls.extend(gateway.store_config().map(|store| call_entry("s3_open_store", store)));
        calls.extend(
            self.objects
                .configs()
                .map(|object| call_entry("bdev_object_create", object)),
        );
        calls.extend(gateway.users().into_iter().map(|user| call_entry("s3_add_user", user)));
        calls.extend(
            gateway
                .grants()
                .into_iter()
                .map(|grant| call_entry("s3_add_grant", grant)),
        );
        calls.extend(
            gateway
                .rdma_devices()
                .into_iter()
                .map(|device| call_entry("s3_add_rdma_device", device)),
        );
        calls.extend(
            gateway
                .shm_listeners()
                .into_iter()
                .map(|listener| call_entry("s3_add_shm_listener", listener)),
        );
        calls.extend(
            gateway
                .listeners()
                .into_iter()
                .map(|listener| call_entry("s3_add_listener", listener)),
        );
        calls
    }

    async fn stop(mut self) {
        self.objects.delete_all().await;
        self.gateway.stop().await;
    }
}
