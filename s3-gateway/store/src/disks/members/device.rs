//! Facts about a device, and I/O to it that needs no worker's buffers.

use std::sync::{Arc, RwLock};

use kantele_runtime::{BufferPool, Device};

use crate::disks::barrier::Barrier;
use crate::disks::io::{Devices, Disks};
use crate::error::{Error, OpenError};
use crate::format::{Address, BLOCK_BYTES, Frame, PROBE_BLOCK};
use crate::health::lease::Lease;

pub const METADATA_BUFFERS: usize = 4;

/// Disks with buffers of their own, so that commits never wait for a client to release a buffer.
pub fn metadata_disks<D: Device>(devices: Devices<D>, lease: Arc<Lease>) -> Result<Disks<D>, OpenError> {
    let region = D::allocate(METADATA_BUFFERS * Frame::BYTES_MAX)?;
    let pool = BufferPool::new(region, Frame::BYTES_MAX);
    Ok(Disks::new(devices, pool, lease)?)
}

/// Disks for the time before a mount, in which no lease limits I/O.
pub fn unleased_disks<D: Device>(devices: Vec<D>) -> Result<Disks<D>, OpenError> {
    let devices = Arc::new(RwLock::new(devices));
    metadata_disks(devices, Arc::new(Lease::unlimited()))
}

/// Disks for one block at a time, in which this device is device 0.
pub fn block_disks<D: Device>(device: &D, lease: Arc<Lease>) -> Result<Disks<D>, OpenError> {
    let devices = Arc::new(RwLock::new(vec![device.clone()]));
    let pool = BufferPool::new(D::allocate(BLOCK_BYTES)?, BLOCK_BYTES);
    Ok(Disks::new(devices, pool, lease)?)
}

/// Finds out whether a store's devices take writes and flushes again.
pub async fn probe<D: Device>(devices: &[D], lease: &Arc<Lease>) -> Result<(), OpenError> {
    for device in devices {
        let disks = block_disks(device, lease.clone())?;
        disks.write(Address::new(0, PROBE_BLOCK), &[0], ()).await?;
        disks.flush(Barrier::Probe, [0]).await?;
    }
    Ok(())
}

/// The legs of a mirror that has several in service. Any other device has none.
pub fn legs<D: Device>(device: &D) -> Result<Vec<D>, Error> {
    match device.legs() {
        Ok(legs) if legs.len() > 1 => Ok(legs),
        Ok(_) => Ok(Vec::new()),
        Err(cause) => Err(Error::io("open a leg of", name(device), cause)),
    }
}

pub fn name<D: Device>(device: &D) -> String {
    device.info().name.clone()
}

/// The blocks of a device that a store can address.
pub fn blocks<D: Device>(device: &D) -> u64 {
    let whole_blocks = device.info().bytes() / BLOCK_BYTES as u64;
    whole_blocks.min(Address::BLOCKS_MAX - 1)
}

/// Fails unless the device's block size suits a store, and the device has so many bytes.
pub fn require_bytes<D: Device>(device: &D, needed: u64) -> Result<(), OpenError> {
    let block_bytes = device.info().block_bytes;
    if !BLOCK_BYTES.is_multiple_of(block_bytes as usize) {
        return Err(OpenError::BlockSize {
            device: name(device),
            block_bytes,
        });
    }
    let bytes = device.info().bytes();
    if bytes < needed {
        return Err(OpenError::TooSmall {
            device: name(device),
            bytes,
            needed,
        });
    }
    Ok(())
}
