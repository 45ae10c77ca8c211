//! What the operator is told about an open store.

use kantele_runtime::{Device, Durability, Fencing};
use kantele_store::{Store, Tenure};
use serde::Serialize;

use super::fullness::Fullness;

/// The answer to `s3_get_store`.
#[derive(Serialize)]
pub struct StoreStatus {
    /// The store's id, in hex.
    pub id: String,
    /// The store's bdevs, in the store's own order.
    pub bdev_names: Vec<String>,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    /// The further room that caches would give up.
    pub evictable_bytes: u64,
    pub fullness: Fullness,
    /// The warnings that say how full the store is.
    #[serde(skip)]
    pub fullness_warnings: Vec<String>,
    /// How many of the store's bdevs are on a mirror that is short of a leg. The warnings name them.
    #[serde(skip)]
    pub degraded_bdevs: usize,
    pub objects: u64,
    /// The version of the store's format, and the features of that version which it uses.
    pub format: u32,
    pub features: Vec<String>,
    /// How often a write has waited for a checkpoint.
    pub checkpoint_waits: u64,
    /// The RAM that the store's index takes, by the store's own count.
    pub index_memory_bytes: u64,
    /// The limit on that RAM, whether it was given or is the default.
    pub index_memory_mib: u64,
    pub writable: bool,
    /// Why the store is not writable, how full it is, what a salvage passed over, and what is amiss with the store's bdevs.
    pub warnings: Vec<String>,
}

impl StoreStatus {
    pub(super) fn of<D: Device>(store: &Store<D>, devices: &[D], tenure: &Tenure<D>, index_limit_bytes: u64) -> Self {
        let status = store.status();
        let mut warnings = Vec::new();
        if let Some(refusal) = &status.refusal {
            warnings.push(refusal.to_string());
        }
        for device in devices.iter().filter(|device| device.is_stalled()) {
            warnings.push(format!("bdev {:?} does not answer", device.info().name));
        }
        // The warnings so far are those that stop writes.
        let writable = warnings.is_empty();
        if status.index_memory_bytes > index_limit_bytes {
            warnings.push("the index is larger than index_memory_mib, so the store takes nothing new".into());
        }
        let (fullness, fullness_warnings) = Fullness::of(&status);
        warnings.extend_from_slice(&fullness_warnings);
        for loss in &status.losses {
            warnings.push(format!("the salvage passed over damage: {loss}"));
        }
        for device in devices {
            warnings.extend(risks_of(device, tenure));
        }
        Self {
            id: hex::encode(status.id),
            bdev_names: devices.iter().map(|device| device.info().name.clone()).collect(),
            capacity_bytes: status.capacity_bytes,
            free_bytes: status.free_bytes,
            evictable_bytes: status.evictable_bytes,
            fullness,
            fullness_warnings,
            degraded_bdevs: devices.iter().filter_map(D::degraded_mirror).count(),
            objects: status.objects,
            format: status.features.version(),
            features: status.features.names(),
            checkpoint_waits: status.checkpoint_waits,
            index_memory_bytes: status.index_memory_bytes,
            index_memory_mib: index_limit_bytes >> 20,
            writable,
            warnings,
        }
    }

    /// Says in the log that the store is open, and what is amiss with it.
    pub(super) fn log_opening(&self) {
        log::info!(
            "the store on {:?} is open: {} objects, {} MiB free",
            self.bdev_names,
            self.objects,
            self.free_bytes >> 20
        );
        for warning in &self.warnings {
            log::warn!("{warning}");
        }
    }
}

/// A warning for each way in which a device that works now could lose data.
pub fn risks_of<D: Device>(device: &D, tenure: &Tenure<D>) -> Vec<String> {
    let name = &device.info().name;
    let mut warnings = Vec::new();
    let doubt = match device.info().durability {
        Durability::Flushed => None,
        Durability::Unproven(reason) => Some(reason),
        Durability::Volatile => Some("it is memory, and is lost when the target stops"),
    };
    if let Some(reason) = doubt {
        warnings.push(format!("bdev {name:?} cannot promise durability: {reason}"));
    }
    if let Some(mirror) = device.forgetful_mirror() {
        warnings.push(format!(
            "raid1 {mirror:?} has no superblock, so it takes back a leg that has missed writes"
        ));
    }
    if let Some(mirror) = device.degraded_mirror() {
        warnings.push(format!(
            "raid1 {mirror:?} is short of a leg, until one has been added and rebuilt"
        ));
    }
    if tenure.fencing(device) == Some(Fencing::UntilItRestarts) {
        warnings.push(format!(
            "bdev {name:?} loses its reservation when its storage restarts; \
             set ptpl_file there, on a bdev with a fixed uuid"
        ));
    }
    warnings
}
