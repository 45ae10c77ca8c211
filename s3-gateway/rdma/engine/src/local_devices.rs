//! The devices with which one thread's buffers are registered, and the choice among them for a peer.

use std::cell::RefCell;
use std::fmt::Display;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use kantele_runtime::BufferPool;
use kantele_token::Port;

use crate::device::Adapter;
use crate::error::{Error, Refusal};
use crate::transfer::RegisteredPool;

struct Registration {
    adapter: Arc<Adapter>,
    memory: Rc<RegisteredPool>,
}

#[derive(Default)]
pub struct LocalDevices {
    registrations: RefCell<Vec<Registration>>,
}

impl LocalDevices {
    /// Registers the pool with each of these devices, and with no other.
    pub fn follow(&self, adapters: Vec<Arc<Adapter>>, pool: &BufferPool) -> Result<(), Error> {
        let is_wanted = |own: &Registration| adapters.iter().any(|adapter| Arc::ptr_eq(&own.adapter, adapter));
        self.registrations.borrow_mut().retain(is_wanted);
        for adapter in adapters {
            if self.memory_of(&adapter).is_none() {
                let memory = Rc::new(RegisteredPool::new(&adapter.device, pool.clone())?);
                warn_of_distance(&adapter, pool);
                self.registrations.borrow_mut().push(Registration { adapter, memory });
            }
        }
        Ok(())
    }

    /// The pool's registration with a device, unless the device has been removed.
    pub fn memory_of(&self, adapter: &Arc<Adapter>) -> Option<Rc<RegisteredPool>> {
        let registrations = self.registrations.borrow();
        let found = registrations.iter().find(|own| Arc::ptr_eq(&own.adapter, adapter))?;
        Some(found.memory.clone())
    }

    /// The devices that have not vanished.
    pub fn present(&self) -> Vec<Arc<Adapter>> {
        let registrations = self.registrations.borrow();
        let adapters = registrations.iter().map(|own| &own.adapter);
        let present = adapters.filter(|adapter| adapter.port.last().is_some());
        present.cloned().collect()
    }

    /// The devices that serve a dialect and may reach a peer. There is at least one.
    pub fn candidates(
        &self,
        peer: impl Display,
        serves_dialect: impl Fn(&Adapter) -> bool,
        permits_peer: impl Fn(&Adapter) -> bool,
    ) -> Result<Vec<Arc<Adapter>>, Refusal> {
        let mut adapters = self.present();
        adapters.retain(|adapter| serves_dialect(adapter));
        if adapters.is_empty() {
            return Err(Refusal::NoDevice);
        }
        adapters.retain(|adapter| permits_peer(adapter));
        if adapters.is_empty() {
            return Err(Refusal::ForeignAddress(peer.to_string()));
        }
        Ok(adapters)
    }

    /// The candidate of the best rank for a peer. Equals share the load.
    pub fn nearest(
        &self,
        peer: Port,
        http_peer: IpAddr,
        serves_dialect: impl Fn(&Adapter) -> bool,
    ) -> Result<Arc<Adapter>, Refusal> {
        let mut adapters = self.candidates(peer, serves_dialect, |adapter| adapter.permits(peer, http_peer))?;
        if adapters.len() == 1 {
            return Ok(adapters.swap_remove(0));
        }
        fastrand::shuffle(&mut adapters);
        let ranked = adapters
            .into_iter()
            .filter_map(|adapter| Some((adapter.rank_for(peer)?, adapter)));
        let (_, best) = ranked.min_by_key(|(rank, _)| *rank).ok_or(Refusal::NoDevice)?;
        Ok(best)
    }
}

/// Warns if this thread's payloads would cross the link between the sockets, which is slower than a fast NIC.
fn warn_of_distance(adapter: &Adapter, pool: &BufferPool) {
    let Some(node) = &adapter.node else { return };
    let number = node.number;
    let core = rustix::thread::sched_getcpu();
    if !node.has_core(core) {
        let cores = &node.cores;
        adapter.warn(format!(
            "S3 core {core} is not on its NUMA node {number}, which has cores {cores}"
        ));
    } else if pool.region().numa_node().is_some_and(|own| own != number) {
        adapter.warn(format!(
            "the buffers of S3 core {core} are not on its NUMA node {number}; add huge pages there"
        ));
    }
}
