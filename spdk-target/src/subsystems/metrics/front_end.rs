//! The metrics listeners, and the RPC methods that add and remove them. They all run on the main worker.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::{Context, bail};
use futures_util::future::join_all;
use kantele_runtime::{Async, Remote, Stop, spawn, tcp_listener};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::http;
use crate::spdk::AppThread;
use crate::subsystems::calls::{NoParameters, methods};
use crate::subsystems::front_end::{FrontEnd, Slot, config_call};
use crate::subsystems::workers::Settings;

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Address {
    address: SocketAddr,
}

struct Listener {
    /// With the port that was chosen, if 0 was asked for.
    address: SocketAddr,
    /// Ends the listener's task and its connections.
    tasks: Stop,
}

pub struct Metrics {
    app: AppThread,
    listeners: Vec<Listener>,
}

methods!(Metrics {
    "metrics_add_listener" => |this, listener: Address| this.add(listener.address),
    "metrics_remove_listener" => |this, listener: Address| this.remove(listener.address).await,
    "metrics_get_listeners" => |this, _: NoParameters| Ok(this.addresses()),
});

impl Metrics {
    fn addresses(&self) -> Vec<Address> {
        let addresses = self.listeners.iter().map(|listener| listener.address);
        addresses.map(|address| Address { address }).collect()
    }

    fn add(&mut self, wanted: SocketAddr) -> anyhow::Result<()> {
        let socket = tcp_listener::listen(wanted)
            .and_then(Async::new)
            .with_context(|| format!("cannot listen on {wanted}"))?;
        let address = socket.get().local_addr()?;
        log::info!("metrics are at http://{address}/metrics");
        let tasks = Stop::default();
        spawn(http::serve(self.app, socket, tasks.token())).detach();
        self.listeners.push(Listener { address, tasks });
        Ok(())
    }

    async fn remove(&mut self, address: SocketAddr) -> anyhow::Result<()> {
        let Some(index) = self.listeners.iter().position(|listener| listener.address == address) else {
            bail!("there is no listener on {address}");
        };
        let listener = self.listeners.remove(index);
        listener.tasks.stop().await;
        Ok(())
    }
}

impl FrontEnd for Metrics {
    const NAME: &CStr = c"metrics";

    fn slot() -> Rc<Slot<Self>> {
        thread_local!(static SLOT: Rc<Slot<Metrics>> = Slot::empty());
        SLOT.with(Rc::clone)
    }

    fn cores(_: &Settings) -> Option<&[u32]> {
        Some(&[])
    }

    fn start(app: AppThread, _: Vec<Remote>) -> anyhow::Result<Self> {
        Ok(Self {
            app,
            listeners: Vec::new(),
        })
    }

    fn config(&self) -> Vec<Value> {
        let addresses = self.addresses().into_iter();
        addresses
            .map(|address| config_call("metrics_add_listener", address))
            .collect()
    }

    async fn stop(self) {
        join_all(self.listeners.into_iter().map(|listener| listener.tasks.stop())).await;
    }
}
