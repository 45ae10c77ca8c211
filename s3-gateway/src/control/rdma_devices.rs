//! Managing the RDMA devices that payloads move through.
//!
//! Invariants:
//! - Between two calls, every worker's buffers are registered with exactly the devices that the engine lists.

use std::rc::Rc;

use kantele_rdma::DeviceConfig;
use kantele_runtime::Device;

use super::error::Error;
use super::gateway::Gateway;
use crate::state::Worker;

impl<D: Device> Gateway<D> {
    pub fn rdma_devices(&self) -> Vec<DeviceConfig> {
        self.state.rdma.devices()
    }

    /// Opens an RDMA device. If any worker cannot register its buffers there, the device is closed again.
    pub async fn add_rdma_device(&mut self, config: DeviceConfig) -> Result<(), Error> {
        let name = config.device.clone();
        if self.rdma_devices().iter().any(|other| other.device == name) {
            return Err(Error::RdmaDeviceExists(name));
        }
        self.start_workers().await?;
        self.state.rdma.add(config).await?;
        if let Err(error) = self.update_registrations().await {
            self.remove_rdma_device(&name).await?;
            return Err(error);
        }
        Ok(())
    }

    pub async fn remove_rdma_device(&mut self, name: &str) -> Result<(), Error> {
        let was_listed = self.state.rdma.remove(name);
        if !was_listed {
            return Err(Error::NoSuchRdmaDevice(name.into()));
        }
        self.update_registrations().await
    }

    /// Makes each worker register its buffers with the engine's devices, and with no others.
    async fn update_registrations(&self) -> Result<(), Error> {
        let state = self.state.clone();
        let follow_engine = async move |worker: Rc<Worker<D>>| worker.rdma.follow(&state.rdma);
        for outcome in self.state.on_each_worker(follow_engine).await {
            outcome?;
        }
        Ok(())
    }
}
