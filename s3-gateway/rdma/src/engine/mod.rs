//! The server's side of every transport.

mod adapter;
mod shard;

use std::sync::{Arc, RwLock};

use adapter::Adapter;
pub(crate) use adapter::{Lease, Link};
pub use shard::{Pairing, Refusal, Shard};

use crate::shared::Grants;
use crate::{DeviceConfig, Error};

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

    pub fn add(&self, config: DeviceConfig) -> Result<(), Error> {
        let adapter = Arc::new(Adapter::open(config)?);
        self.adapters.write().unwrap().push(adapter);
        Ok(())
    }

    /// Returns whether it was there.
    pub fn remove(&self, device: &str) -> bool {
        self.adapters.write().unwrap().extract_if(.., |adapter| adapter.config.device == device).count() > 0
    }

    /// Lets go of what has ended or has not been used for long. Call it every few seconds.
    pub fn sweep(&self) {
        self.adapters().iter().for_each(|adapter| adapter.sweep());
    }
}
