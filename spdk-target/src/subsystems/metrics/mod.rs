//! The `metrics` subsystem: Prometheus's text at `/metrics`, and a verdict at `/health`.

mod exposition;
mod http;

use std::ffi::CStr;
use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;

use anyhow::Context;
use kantele_runtime::{Async, Remote, Stop, spawn};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{FrontEnd, NoParameters, State, call_entry, methods, workers};
use crate::spdk::AppThread;

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Address {
    address: SocketAddr,
}

pub struct Metrics {
    app: AppThread,
    listeners: Vec<(Address, Stop)>,
}

methods!(Metrics {
    "metrics_add_listener" => |this, listener: Address| this.add(listener.address),
    "metrics_remove_listener" => |this, listener: Address| this.remove(listener.address).await,
    "metrics_get_listeners" => |this, _: NoParameters| Ok(this.addresses().collect::<Vec<_>>()),
});

impl Metrics {
    fn addresses(&self) -> impl Iterator<Item = Address> {
        self.listeners.iter().map(|(address, _)| *address)
    }

    fn add(&mut self, wanted: SocketAddr) -> anyhow::Result<()> {
        let socket = TcpListener::bind(wanted)
            .and_then(Async::new)
            .with_context(|| format!("cannot listen on {wanted}"))?;
        let (address, stop) = (socket.get().local_addr()?, Stop::default());
        log::info!("metrics are at http://{address}/metrics");
        spawn(http::serve(self.app, socket, stop.token())).detach();
        self.listeners.push((Address { address }, stop));
        Ok(())
    }

    async fn remove(&mut self, address: SocketAddr) -> anyhow::Result<()> {
        let index = self.addresses().position(|own| own.address == address);
        self.listeners
            .remove(index.with_context(|| format!("there is no listener on {address}"))?)
            .1
            .stop()
            .await;
        Ok(())
    }
}

impl FrontEnd for Metrics {
    const NAME: &CStr = c"metrics";

    fn state() -> Rc<State<Self>> {
        thread_local!(static STATE: Rc<State<Metrics>> = Rc::default());
        STATE.with(Rc::clone)
    }

    fn cores(_: &workers::Settings) -> Option<&[u32]> {
        Some(&[])
    }

    fn start(app: AppThread, _: Vec<Remote>) -> anyhow::Result<Self> {
        Ok(Self {
            app,
            listeners: Vec::new(),
        })
    }

    fn config(&self) -> Vec<Value> {
        self.addresses()
            .map(|listener| call_entry("metrics_add_listener", listener))
            .collect()
    }

    async fn stop(self) {
        futures_util::future::join_all(self.listeners.into_iter().map(|(_, stop)| stop.stop())).await;
    }
}
