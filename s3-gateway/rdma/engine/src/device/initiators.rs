//! A device's DC initiators, which are made ahead of need.
//!
//! Invariants:
//! - An initiator serves one transfer at a time, since an error stops it with all its work.
//! - An idle initiator has nothing in flight, and has met no error.
//! - There are never more initiators than the transfers that have run at once, plus [`WARM`].

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::port_watch::Sighting;
use super::workshop::{Kept, Workshop};
use kantele_verbs::Error;
use kantele_verbs::{DcInitiator, Device, PortState, Route};

/// How many idle initiators are kept ready: as many as one client can use on one core.
const WARM: usize = 64;
/// How long idle initiators beyond [`WARM`] are kept.
const IDLE_LIFETIME: Duration = Duration::from_secs(60);

struct IdleInitiator {
    initiator: Kept<DcInitiator>,
    since: Instant,
}

pub struct Initiators {
    device: Arc<Device>,
    route: Route,
    workshop: Workshop,
    /// Oldest first.
    idle: Mutex<VecDeque<IdleInitiator>>,
    is_restocking: AtomicBool,
}

impl Initiators {
    pub fn new(device: &Arc<Device>, route: Route, workshop: &Workshop) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            route,
            workshop: workshop.clone(),
            idle: Mutex::default(),
            is_restocking: AtomicBool::new(false),
        })
    }

    /// Makes an initiator, which blocks.
    pub fn make(&self) -> Result<Kept<DcInitiator>, Error> {
        Ok(self.workshop.keep(DcInitiator::new(&self.device, self.route)?))
    }

    /// Takes the newest idle initiator that fits the port, and lets go of newer ones that do not.
    fn take_idle(&self, port: &PortState) -> Option<Kept<DcInitiator>> {
        let mut idle = self.idle.lock().unwrap();
        loop {
            let initiator = idle.pop_back()?.initiator;
            if initiator.fits(port) {
                return Some(initiator);
            }
        }
    }

    /// Takes an idle initiator that fits the port as it is now, or else has one made.
    pub async fn take(self: &Arc<Self>, port: Arc<Sighting>) -> Result<Kept<DcInitiator>, Error> {
        if let Some(initiator) = self.take_idle(&port.state) {
            return Ok(initiator);
        }
        let this = self.clone();
        // Another transfer may have ended while this call waited for the maker.
        let take_or_make = move || match this.take_idle(&port.state) {
            Some(initiator) => Ok(initiator),
            None => this.make(),
        };
        self.workshop.maker.run(take_or_make).await
    }

    /// Keeps an initiator that has nothing in flight, and has met no error.
    pub fn give_back(&self, initiator: Kept<DcInitiator>) {
        let since = Instant::now();
        self.idle.lock().unwrap().push_back(IdleInitiator { initiator, since });
    }

    /// Lets go of the initiators that are stale or surplus, and has the missing ones made.
    pub fn sweep(self: &Arc<Self>, port: &PortState) {
        let mut idle = self.idle.lock().unwrap();
        idle.retain(|own| own.initiator.fits(port));
        while idle.len() > WARM && idle[0].since.elapsed() > IDLE_LIFETIME {
            idle.pop_front();
        }
        if idle.len() < WARM && !self.is_restocking.swap(true, Relaxed) {
            self.restock();
        }
    }

    /// Makes the missing initiators one at a time, so that a request that needs the maker waits for one at most.
    /// Removing the device stops this.
    fn restock(self: &Arc<Self>) {
        let weak = Arc::downgrade(self);
        self.workshop.maker.detach(move || {
            let Some(this) = weak.upgrade() else { return };
            let is_short = this.idle.lock().unwrap().len() < WARM;
            // After a failure the next sweep tries again. A request that finds none idle reports the cause.
            if is_short && let Ok(initiator) = this.make() {
                this.give_back(initiator);
                this.restock();
            } else {
                this.is_restocking.store(false, Relaxed);
            }
        });
    }
}
