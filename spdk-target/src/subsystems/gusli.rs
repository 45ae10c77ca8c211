//! The `gusli` subsystem: the Gusli server, and the bdevs that it exports.
//!
//! Invariants:
//! - An export whose bdev is being deleted is deleted too, since the bdev's deletion waits for that.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::rc::Rc;

use gusli_server::{ExportConfig, Server};
use kantele_runtime::{Device, Remote, Stop, spawn};
use serde::Deserialize;
use serde_json::Value;

use super::calls::{NoParameters, methods};
use super::front_end::{FrontEnd, Slot, change_soon, config_call, within_deadline};
use super::workers::Settings;
use crate::spdk::{AppThread, Bdev, Purpose};

pub struct Gusli {
    app: AppThread,
    pub server: Server<Bdev>,
    /// By the id of the export.
    exported: BTreeMap<String, ExportedBdev>,
    workers: Vec<Remote>,
}

struct ExportedBdev {
    bdev: Bdev,
    /// Closes the channels that keep the workers connected to a bdev on another machine.
    kept_channels: Stop,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Id<T> {
    id: T,
}

methods!(Gusli {
    "gusli_create_export" => |this, config: ExportConfig| this.create_export(config).await,
    "gusli_delete_export" => |this, export: Id<String>| this.delete_export(&export.id).await,
    "gusli_get_exports" => |this, _: NoParameters| Ok(this.server.exports()),
    "gusli_get_sessions" => |this, _: NoParameters| Ok(this.server.sessions()),
    "gusli_end_session" => |this, session: Id<u64>| this.end_session(session.id).await,
});

impl Gusli {
    async fn create_export(&mut self, mut config: ExportConfig) -> anyhow::Result<()> {
        if self.is_object(&config.bdev_name)? {
            config.read_only = true;
        }
        let purpose = if config.read_only {
            Purpose::Read
        } else {
            Purpose::Write
        };
        let on_removed = || change_soon(Self::follow_removals);
        let bdev = Bdev::open(self.app, &config.bdev_name, purpose, on_removed)?;

        let id = config.id.clone();
        self.server.create_export(config, bdev.clone()).await?;
        let kept_channels = Stop::default();
        if bdev.is_over_fabrics(self.app) {
            self.keep_connected(&bdev, &kept_channels);
        }
        self.exported.insert(id, ExportedBdev { bdev, kept_channels });
        Ok(())
    }

    fn is_object(&self, bdev_name: &str) -> anyhow::Result<bool> {
        let bdev = Bdev::open(self.app, bdev_name, Purpose::Read, || {})?;
        Ok(bdev.is_object(self.app))
    }

    /// Keeps a channel open on each worker. On SPDK 20.07, a session that had to connect to a frozen shelf would block
    /// its reactor.
    fn keep_connected(&self, bdev: &Bdev, until: &Stop) {
        for worker in &self.workers {
            let bdev = bdev.clone();
            let token = until.token();
            worker.call(move || {
                let channel = bdev.channel();
                spawn(async move {
                    token.stopped().await;
                    // The channel goes before the token, so that it is closed when the stop returns.
                    drop(channel);
                })
                .detach();
            });
        }
    }

    async fn delete_export(&mut self, id: &str) -> anyhow::Result<()> {
        if let Some(exported) = self.exported.remove(id) {
            exported.kept_channels.stop().await;
        }
        let deleted = within_deadline(self.server.delete_export(id)).await?;
        Ok(deleted?)
    }

    async fn end_session(&mut self, id: u64) -> anyhow::Result<()> {
        let ended = within_deadline(self.server.end_session(id)).await?;
        Ok(ended?)
    }

    /// Deletes the exports whose bdevs are being deleted.
    async fn follow_removals(&mut self) -> anyhow::Result<()> {
        while let Some(id) = self.export_of_removed_bdev() {
            log::warn!("deleting Gusli export {id:?}, whose bdev is being removed");
            self.delete_export(&id).await?;
        }
        Ok(())
    }

    fn export_of_removed_bdev(&self) -> Option<String> {
        let (id, _) = self.exported.iter().find(|(_, exported)| exported.bdev.is_removed())?;
        Some(id.clone())
    }
}

impl FrontEnd for Gusli {
    const NAME: &CStr = c"gusli";

    fn slot() -> Rc<Slot<Self>> {
        thread_local!(static SLOT: Rc<Slot<Gusli>> = Slot::empty());
        SLOT.with(Rc::clone)
    }

    fn cores(settings: &Settings) -> Option<&[u32]> {
        settings.gusli_cores.as_deref()
    }

    fn start(app: AppThread, workers: Vec<Remote>) -> anyhow::Result<Self> {
        Ok(Self {
            app,
            server: Server::new(workers.clone())?,
            exported: BTreeMap::new(),
            workers,
        })
    }

    fn config(&self) -> Vec<Value> {
        let exports = self.server.exports().into_iter();
        exports
            .map(|export| config_call("gusli_create_export", export.config))
            .collect()
    }

    async fn stop(self) {
        for exported in self.exported.into_values() {
            exported.kept_channels.stop().await;
        }
        self.server.stop().await;
    }
}
