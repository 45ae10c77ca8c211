//! What all threads share: the RDMA devices, and the shared memory that clients have handed over.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use kantele_shm_server::Grants;

use crate::device::{Adapter, DeviceConfig, DeviceStatus, Workshop};
use crate::error::Error;

#[derive(Default)]
pub struct Engine {
    adapters: RwLock<Vec<Arc<Adapter>>>,
    grants: Arc<Grants>,
}

impl Engine {
    pub(crate) fn adapters(&self) -> Vec<Arc<Adapter>> {
        self.adapters.read().unwrap().clone()
    }

    /// Where a listener for shared memory puts what it is given.
    pub fn grants(&self) -> Arc<Grants> {
        self.grants.clone()
    }

    pub fn devices(&self) -> Vec<DeviceConfig> {
        self.adapters().iter().map(|adapter| adapter.config.clone()).collect()
    }

    /// How each device is doing, by its name.
    pub fn statuses(&self) -> BTreeMap<String, DeviceStatus> {
        let entry = |adapter: &Arc<Adapter>| (adapter.config.device.clone(), adapter.status());
        self.adapters().iter().map(entry).collect()
    }

    /// Opens a device. A worker uses it once it has followed the engine.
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
        let adapters = self.adapters();
        if let Some(twin) = adapters.iter().find(|other| new.shares_subnet_prefix_with(other)) {
            new.warn(format!(
                "it has the subnet prefix of {:?}; if the two are on separate rails, give each rail a prefix of its own",
                twin.device.name
            ));
        }
    }

    /// Forgets a device, and returns whether it was there.
    pub fn remove(&self, device: &str) -> bool {
        let mut adapters = self.adapters.write().unwrap();
        let count_before = adapters.len();
        adapters.retain(|adapter| adapter.config.device != device);
        adapters.len() < count_before
    }

    /// Lets go of what has ended or has not been used for long, and looks at each port. Call this every second.
    pub fn sweep(&self) {
        for adapter in self.adapters() {
            adapter.sweep();
        }
    }
}
