//! A device's DC initiators, which are made ahead of need.
//!
//! An error stops an initiator with all its work, so each serves one transfer at a time. There are never more than
//! the transfers that have run at once, plus [`WARM`].

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::port_watch::Sighting;
use super::workshop::{Kept, Workshop};
use kantele_verbs::Error;
use kantele_verbs::{DcInitiator, Device, PortState, Route};

/// How many idle ones are kept ready: as many as one core runs transfers.
const WARM: usize = 64;
/// For idle ones beyond that.
const IDLE_LIFETIME: Duration = Duration::from_secs(60);

pub struct Initiators {
    device: Arc<Device>,
    route: Route,
    workshop: Workshop,
    /// With the time since when each has been idle, oldest first.
    idle: Mutex<VecDeque<(Kept<DcInitiator>, Instant)>>,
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

    /// This blocks.
    pub fn make(&self) -> Result<Kept<DcInitiator>, Error> {
        Ok(self.workshop.keep(DcInitiator::new(&self.device, self.route)?))
    }

    fn take_idle(&self, port: &PortState) -> Option<Kept<DcInitiator>> {
        let mut idle = self.idle.lock().unwrap();
        std::iter::from_fn(|| idle.pop_back())
            .map(|(initiator, _)| initiator)
            .find(|own| own.fits(port))
    }

    /// An idle one that fits the port as it is now, or else a new one.
    pub async fn take(self: &Arc<Self>, port: Arc<Sighting>) -> Result<Kept<DcInitiator>, Error> {
        if let Some(initiator) = self.take_idle(&port.state) {
            return Ok(initiator);
        }
        let this = self.clone();
        // Another transfer may have ended while this call waited for its turn.
        self.workshop
            .maker
            .run(move || this.take_idle(&port.state).map_or_else(|| this.make(), Ok))
            .await
    }

    /// For one that has nothing in flight, and has met no error.
    pub fn give_back(&self, initiator: Kept<DcInitiator>) {
        self.idle.lock().unwrap().push_back((initiator, Instant::now()));
    }

    /// Lets go of those that are stale or surplus, and has the missing ones made.
    pub fn sweep(self: &Arc<Self>, port: &PortState) {
        let mut idle = self.idle.lock().unwrap();
        idle.retain(|(initiator, _)| initiator.fits(port));
        while idle.len() > WARM && idle[0].1.elapsed() > IDLE_LIFETIME {
            idle.pop_front();
        }
        if idle.len() < WARM && !self.is_restocking.swap(true, Relaxed) {
            self.restock();
        }
    }

    /// Makes one at a time, so that a request that needs the maker waits for one at most. A removed device stops it.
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
