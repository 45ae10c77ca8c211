//! The last known state of a device's port, so that no request has to ask the kernel for it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

use kantele_runtime::Helper;

use crate::verbs::{Device, PortState};
use crate::{Error, topology};

pub(crate) struct Sighting {
    pub state: PortState,
    pub link_bytes_per_second: f64,
}

fn look_at(device: &Device) -> Result<Arc<Sighting>, Error> {
    let state = device.state()?;
    Ok(Arc::new(Sighting { state, link_bytes_per_second: topology::link_bytes_per_second(device) }))
}

pub(crate) struct PortWatch {
    device: Arc<Device>,
    /// `None` once the device has vanished.
    last: RwLock<Option<Arc<Sighting>>>,
    is_refreshing: AtomicBool,
}

impl PortWatch {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>, Error> {
        let last = RwLock::new(Some(look_at(device)?));
        Ok(Arc::new(Self { device: device.clone(), last, is_refreshing: AtomicBool::new(false) }))
    }

    /// `None` once the device has vanished.
    pub fn last(&self) -> Option<Arc<Sighting>> {
        self.last.read().unwrap().clone()
    }

    /// Looks at the port again on the helper, unless that has been asked for already.
    pub fn refresh(self: &Arc<Self>, helper: &Helper) {
        if self.is_refreshing.swap(true, Relaxed) {
            return;
        }
        let this = self.clone();
        helper.detach(move || {
            let now = look_at(&this.device);
            this.log_change(&now);
            *this.last.write().unwrap() = now.ok();
            this.is_refreshing.store(false, Relaxed);
        });
    }

    fn log_change(&self, now: &Result<Arc<Sighting>, Error>) {
        let Some(before) = self.last() else { return };
        let name = &self.device.name;
        let advice = "remove it, and add it when it is back";
        match now {
            Err(Error::Vanished(_)) => log::error!("RDMA device {name:?} has vanished; {advice}"),
            Err(cause) => log::error!("RDMA device {name:?} has vanished ({cause}); {advice}"),
            Ok(now) if now.state.is_active != before.state.is_active => {
                log::warn!("the port of RDMA device {name:?} is {}", if now.state.is_active { "up" } else { "down" });
            }
            Ok(now) if now.state.mtu_bytes != before.state.mtu_bytes => {
                log::warn!("RDMA device {name:?} now has an MTU of {}", now.state.mtu_bytes);
            }
            Ok(_) => {}
        }
    }
}
