//! What SPDK holds for an object bdev, and for each of its channels.
//!
//! Invariants:
//! - SPDK destroys a bdev only after closing all its channels, and closes a channel only when it has no I/O.
#![expect(unsafe_code)]

use std::sync::Arc;

use futures_channel::oneshot;
use kantele_runtime::IoError;
use s3_gateway::PinnedObject;
use serde_json::Value;

use crate::spdk::bdev::{Bdev, RawChannel};

/// The state of one object bdev.
pub struct BdevState {
    pub object: Arc<PinnedObject<Bdev>>,
    /// Whether every read goes through the store, which checks its checksums.
    pub verifies: bool,
    /// What `bdev_get_bdevs` shows.
    pub description: Value,
    /// Dropping it reports the bdev's end. It comes last, so that the object has been let go by then.
    pub _alive: oneshot::Sender<()>,
}

/// The state of one channel. Any SPDK thread may read from an object bdev, so each has its own channels to the store's.
pub struct ChannelState {
    bdev: *const BdevState,
    /// In the order of the object's devices.
    pub below: Vec<RawChannel>,
}

impl ChannelState {
    /// # Safety
    /// This is an SPDK thread, and `bdev` outlives the result.
    pub unsafe fn open(bdev: &BdevState) -> Result<Self, IoError> {
        let mut below = Vec::new();
        for device in &bdev.object.devices {
            // SAFETY: this is an SPDK thread.
            let channel = unsafe { device.as_open().descriptor.channel_of_spdk_thread() }?;
            below.push(channel);
        }
        Ok(Self { bdev, below })
    }

    #[inline]
    pub fn bdev(&self) -> &BdevState {
        // SAFETY: a bdev outlives its channels.
        unsafe { &*self.bdev }
    }
}
