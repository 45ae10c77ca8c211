//! The `gusli` subsystem.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::rc::Rc;

use gusli_server::{ExportConfig, Server};
use kantele_runtime::{Device, Remote, Stop, spawn};
use serde::Deserialize;
use serde_json::Value;

use super::{FrontEnd, NoParameters, State, call_entry, methods, within_deadline, workers};
use crate::spdk::{AppThread, Bdev, Purpose};

pub struct Gusli {
    app: AppThread,
    pub server: Server<Bdev>,
    /// By export: its bdev, and what ends the connections that are kept to it.
    bdevs: BTreeMap<String, (Bdev, Stop)>,
    workers: Vec<Remote>,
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
    "gusli_end_session" => |this, session: Id<u64>| Ok(within_deadline(this.server.end_session(session.id)).await??),
});

impl Gusli {
    async fn create_export(&mut self, mut config: ExportConfig) -> anyhow::Result<()> {
        config.read_only |= Bdev::open(self.app, &config.bdev_name, Purpose::Read, || {})?.is_object(self.app);
        let (id, purpose) = (
            config.id.clone(),
            if config.read_only {
                Purpose::Read
            } else {
                Purpose::Write
            },
        );
        let bdev = Bdev::open(self.app, &config.bdev_name, purpose, || {
            spawn(super::with(Self::follow_removals)).detach()
        })?;
        self.server.create_export(config, bdev.clone()).await?;
        let connections = Stop::default();
        if bdev.is_over_fabrics(self.app) {
            self.keep_connected(&bdev, &connections);
        }
        self.bdevs.insert(id, (bdev, connections));
        Ok(())
    }

    /// On SPDK 20.07, a session that had to connect to a frozen shelf would block its reactor.
    fn keep_connected(&self, bdev: &Bdev, connections: &Stop) {
        for worker in &self.workers {
            let (bdev, token) = (bdev.clone(), connections.token());
            worker.call(move || {
                let channel = bdev.channel();
                spawn(async move { drop((token.or_stop(std::future::pending::<()>()).await, channel)) }).detach();
            });
        }
    }

    async fn delete_export(&mut self, id: &str) -> anyhow::Result<()> {
        if let Some((_, connections)) = self.bdevs.remove(id) {
            connections.stop().await;
        }
        Ok(within_deadline(self.server.delete_export(id)).await??)
    }

    async fn follow_removals(&mut self) -> anyhow::Result<()> {
        while let Some(id) = self
            .bdevs
            .iter()
            .find(|(_, (bdev, _))| bdev.is_removed())
            .map(|(id, _)| id.clone())
        {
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
        Ok(Self {
            app,
            server: Server::new(workers.clone())?,
            bdevs: BTreeMap::new(),
            workers,
        })
    }

    fn config(&self) -> Vec<Value> {
        self.server
            .exports()
            .into_iter()
            .map(|export| call_entry("gusli_create_export", export.config))
            .collect()
    }

    async fn stop(self) {
        for (_, connections) in self.bdevs.into_values() {
            connections.stop().await;
        }
        self.server.stop().await;
    }
}
