//! The last known state of a device's port, so that no request has to ask the kernel for it.
//!
//! Invariants:
//! - At most one look at the port is queued or running, and only that look replaces the last sighting.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

use kantele_runtime::Helper;

use super::topology;
use kantele_verbs::Error;
use kantele_verbs::{Device, PortState};

/// What one look at a port has found.
pub struct Sighting {
    pub state: PortState,
    pub link_bytes_per_second: f64,
}

fn look_at(device: &Device) -> Result<Arc<Sighting>, Error> {
    let state = device.state()?;
    Ok(Arc::new(Sighting {
        state,
        link_bytes_per_second: topology::link_bytes_per_second(device),
    }))
}

pub struct PortWatch {
    device: Arc<Device>,
    /// `None` once the device has vanished.
    last: RwLock<Option<Arc<Sighting>>>,
    is_refreshing: AtomicBool,
}

impl PortWatch {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>, Error> {
        let last = RwLock::new(Some(look_at(device)?));
        Ok(Arc::new(Self {
            device: device.clone(),
            last,
            is_refreshing: AtomicBool::new(false),
        }))
    }

    /// The last sighting, or `None` once the device has vanished.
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
            match look_at(&this.device) {
                Ok(now) => this.note_sighting(now),
                Err(cause) if means_vanished(&cause) => this.note_absence(),
                // The next look may succeed, and requests report their own failures meanwhile.
                Err(cause) => log::debug!("cannot look at RDMA device {:?}: {cause}", this.device.name),
            }
            this.is_refreshing.store(false, Relaxed);
        });
    }

    fn note_sighting(&self, now: Arc<Sighting>) {
        let name = &self.device.name;
        match self.last() {
            None => log::warn!("RDMA device {name:?} answers again"),
            Some(before) if now.state.is_active != before.state.is_active => {
                let state = if now.state.is_active { "up" } else { "down" };
                log::warn!("the port of RDMA device {name:?} is {state}");
            }
            Some(before) if now.state.mtu_bytes != before.state.mtu_bytes => {
                log::warn!("RDMA device {name:?} now has an MTU of {}", now.state.mtu_bytes);
            }
            Some(_) => {}
        }
        *self.last.write().unwrap() = Some(now);
    }

    fn note_absence(&self) {
        if self.last().is_some() {
            let name = &self.device.name;
            log::error!("RDMA device {name:?} has vanished; remove it, and add it when it is back");
            *self.last.write().unwrap() = None;
        }
    }
}

fn means_vanished(error: &Error) -> bool {
    match error {
        Error::Vanished(_) => true,
        Error::Call { cause, .. } => matches!(cause.raw_os_error(), Some(libc::EIO | libc::ENODEV)),
        _ => false,
    }
}
