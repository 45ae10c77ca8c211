//! The watch over one shared device: its reservation, and whether it still answers.
//!
//! Invariants:
//! - Every owner of a store reserves with the same key, which comes from the store's id.
//! - A reservation that was lost is seized again only within the lease.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use kantele_runtime::{Device, Fencing, IoError, Reserve, StopToken, sleep};

use super::timing::BEAT;
use crate::disks::Disks;
use crate::disks::members::{block_disks, name};
use crate::error::{Error, OpenError};
use crate::format::{Address, Extent, StoreId};
use crate::health::lease::Lease;

pub struct Keeper<D: Device> {
    device: D,
    disks: Disks<D>,
    key: u64,
    /// What the device said of itself when it was last joined or seized.
    fencing: Cell<Fencing>,
}

impl<D: Device> Keeper<D> {
    pub fn new(device: &D, store_id: StoreId) -> Result<Self, OpenError> {
        assert!(device.is_shared());
        let key_bytes = store_id.first_chunk().expect("an id is longer than a key");
        Ok(Self {
            device: device.clone(),
            disks: block_disks(device, Arc::new(Lease::unlimited()))?,
            key: u64::from_le_bytes(*key_bytes),
            fencing: Cell::new(Fencing::None),
        })
    }

    pub fn keeps(&self, device: &D) -> bool {
        name(&self.device) == name(device)
    }

    pub fn fencing(&self) -> Fencing {
        self.fencing.get()
    }

    async fn reserve(&self, step: Reserve) -> Result<Fencing, Error> {
        let outcome = self.device.reserve(step, self.key).await;
        outcome.map_err(|cause| Error::io("reserve", name(&self.device), cause))
    }

    /// Gets leave to write to the device, beside whoever has that already.
    pub async fn join(&self) -> Result<(), Error> {
        let fencing = self.reserve(Reserve::Join).await?;
        self.fencing.set(fencing);
        Ok(())
    }

    /// Shuts every other host out of the device.
    pub async fn seize(&self) -> Result<(), Error> {
        let fencing = self.reserve(Reserve::Seize).await?;
        self.fencing.set(fencing);
        Ok(())
    }

    /// Gives the reservation up. A failure is only logged.
    pub async fn leave(&self) {
        if let Err(error) = self.reserve(Reserve::Leave).await {
            log::warn!("{error}, so it may stay reserved until the store is opened again");
        }
    }

    /// Whether a read of the device succeeds.
    pub async fn answers(&self) -> bool {
        let first_block = Extent::block(Address::new(0, 0));
        self.disks.read(first_block, ()).await.is_ok()
    }

    /// Reads from the device at every beat, so that an idle store notices its failure. It also mends the reservation,
    /// which a shelf that has restarted, or a leg that is new, does not have.
    pub async fn keep_watch(self: Rc<Self>, lease: Arc<Lease>, stop: StopToken) {
        while stop.or_stop(sleep(BEAT)).await.is_some() {
            if self.answers().await {
                self.mend_reservation(&lease).await;
            }
        }
    }

    async fn mend_reservation(&self, lease: &Lease) {
        let confirmation = self.device.reserve(Reserve::Confirm, self.key).await;
        let is_lost = confirmation == Err(IoError::Reserved);
        // Within the lease, no successor has seized the device yet.
        if !is_lost || !lease.is_valid() {
            return;
        }
        let device = name(&self.device);
        match self.seize().await {
            Ok(()) => log::warn!("bdev {device:?} had lost its reservation, and has it again"),
            Err(error) => log::error!("{error}"),
        }
    }
}
