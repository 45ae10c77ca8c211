//! The `gusli` subsystem.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::rc::Rc;

use gusli_server::{ExportConfig, Server};
use kantele_runtime::{Remote, spawn};
use serde::Deserialize;
use serde_json::Value;

use super::{FrontEnd, NoParameters, State, call_entry, methods, workers};
use crate::spdk::{AppThread, Bdev, Purpose};

pub struct Gusli {
    app: AppThread,
    pub server: Server<Bdev>,
    /// By export.
    bdevs: BTreeMap<String, Bdev>,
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
    "gusli_end_session" => |this, session: Id<u64>| Ok(this.server.end_session(session.id).await?),
});

impl Gusli {
    async fn create_export(&mut self, mut config: ExportConfig) -> anyhow::Result<()> {
        config.read_only |= Bdev::open(self.app, &config.bdev_name, Purpose::Read, || {})?.is_object();
        let (id, purpose) = (config.id.clone(), if config.read_only { Purpose::Read } else { Purpose::Write });
        let bdev =
            Bdev::open(self.app, &config.bdev_name, purpose, || spawn(super::with(Self::follow_removals)).detach())?;
        self.server.create_export(config, bdev.clone()).await?;
        self.bdevs.insert(id, bdev);
        Ok(())
    }

    async fn delete_export(&mut self, id: &str) -> anyhow::Result<()> {
        self.bdevs.remove(id);
        Ok(self.server.delete_export(id).await?)
    }

    async fn follow_removals(&mut self) -> anyhow::Result<()> {
        while let Some(id) = self.bdevs.iter().find(|(_, bdev)| bdev.is_removed()).map(|(id, _)| id.clone()) {
            log::warn!("deleting Gusli export {id:?}, whose bdev is being removed");
            self.delete_export(&id).await?;
        }
        Ok(())
    }
}

impl FrontEnd for Gusli {
    const NAME: &CStr = c"gusli";

    fn state() -> Rc<State<Self>> {
        thread_local!(static STATE: Rc<State<Gusli>> = Rc::default());
        STATE.with(Rc::clone)
    }

    fn cores(settings: &workers::Settings) -> Option<&[u32]> {
        settings.gusli_cores.as_deref()
    }

    fn start(app: AppThread, workers: Vec<Remote>) -> anyhow::Result<Self> {
        Ok(Self { app, server: Server::new(workers)?, bdevs: BTreeMap::new() })
    }

    fn config(&self) -> Vec<Value> {
        self.server.exports().into_iter().map(|export| call_entry("gusli_create_export", export.config)).collect()
    }

    async fn stop(self) {
        self.server.stop().await;
    }
}
