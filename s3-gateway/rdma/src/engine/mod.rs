//! The server's side of every transport.

mod adapter;
mod choice;
mod initiators;
mod link;
mod pace;
mod paths;
mod port_watch;
mod shard;
mod workshop;

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use adapter::Adapter;
pub(crate) use link::{Lease, Link};
pub(crate) use pace::DEPTH_MIN;
pub use pace::Pace;
use serde::Serialize;
pub use shard::{Pairing, Refusal, Shard};
use workshop::Workshop;

use crate::shared::Grants;
use crate::{DeviceConfig, Error};

/// How a device is doing.
#[derive(Clone, Serialize)]
pub struct DeviceStatus {
    /// `up`, `down` or `vanished`.
    pub state: &'static str,
    pub mtu: Option<u32>,
    pub warnings: Vec<String>,
}

/// The devices that a gateway serves RDMA on, and the shared memory that it has been granted.
#[derive(Default)]
pub struct Engine {
    adapters: RwLock<Vec<Arc<Adapter>>>,
    pub(crate) grants: Arc<Grants>,
}

impl Engine {
    fn adapters(&self) -> Vec<Arc<Adapter>> {
        self.adapters.read().unwrap().clone()
    }

    pub fn devices(&self) -> Vec<DeviceConfig> {
        self.adapters().iter().map(|adapter| adapter.config.clone()).collect()
    }

    /// By name.
    pub fn statuses(&self) -> BTreeMap<String, DeviceStatus> {
        let status = |adapter: &Arc<Adapter>| {
            let port = adapter.port.last();
            let state = match &port {
                Some(port) if port.state.is_active => "up",
                Some(_) => "down",
                None => "vanished",
            };
            let mtu = port.map(|port| port.state.mtu_bytes);
            let warnings = adapter.warnings.lock().unwrap().clone();
            (adapter.config.device.clone(), DeviceStatus { state, mtu, warnings })
        };
        self.adapters().iter().map(status).collect()
    }

    pub async fn add(&self, config: DeviceConfig) -> Result<(), Error> {
        let workshop = Workshop::new()?;
        let maker = workshop.maker.clone();
        let adapter = maker.run(|| Adapter::open(config, workshop)).await?;
        self.warn_of_twin_rails(&adapter);
        // The first sweep warms the initiators.
        adapter.sweep();
        self.adapters.write().unwrap().push(Arc::new(adapter));
        Ok(())
    }

    fn warn_of_twin_rails(&self, new: &Adapter) {
        let is_twin = |other: &Arc<Adapter>| match (new.port.last(), other.port.last()) {
            (Some(one), Some(other)) => choice::share_subnet_prefix(&one.state, &other.state),
            _ => false,
        };
        if let Some(twin) = self.adapters().into_iter().find(is_twin) {
            new.warn(format!(
                "it has the subnet prefix of {:?}; if the two are on separate rails, give each rail a prefix of its own",
                twin.device.name
            ));
        }
    }

    /// Returns whether it was there.
    pub fn remove(&self, device: &str) -> bool {
        self.adapters
            .write()
            .unwrap()
            .extract_if(.., |adapter| adapter.config.device == device)
            .count()
            > 0
    }

    /// Lets go of what has ended or has not been used for long, and looks at each port. Call it every second.
    pub fn sweep(&self) {
        self.adapters().iter().for_each(|adapter| adapter.sweep());
    }
}
