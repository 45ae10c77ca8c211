//! A device that has a superblock: reading its two copies, and writing them.
//!
//! Invariants:
//! - One copy is durable before the other is touched, so a power cut leaves at least one of them valid.
//! - Both copies are durable before anything relies on their new contents.

use std::sync::Arc;

use kantele_runtime::Device;

use super::device::{block_disks, name, require_bytes, unleased_disks};
use crate::disks::barrier::Barrier;
use crate::disks::io::Disks;
use crate::error::{Error, OpenError};
use crate::format::{Address, BLOCK_BYTES, Extent, Found, RESERVED_BLOCKS, SUPERBLOCK_COPIES, Superblock};
use crate::health::lease::Lease;

/// A device of a store, as a mount finds it.
pub struct Member<D> {
    pub device: D,
    /// What a mount reads: the device, or the leg of a mirror that is furthest ahead.
    pub source: D,
    /// Empty unless the device is a mirror with several legs in service.
    pub legs: Vec<D>,
    pub superblock: Superblock,
    /// The copy to overwrite first: the other one is known to be good.
    pub weaker_copy: usize,
    pub copies_agree: bool,
}

impl<D: Device> Member<D> {
    /// Reads a device's superblock. Returns `None` if neither copy shows any sign of one.
    pub async fn read(device: &D) -> Result<Option<Self>, OpenError> {
        require_bytes(device, RESERVED_BLOCKS * BLOCK_BYTES as u64)?;
        let Some(mut copies) = read_copies(device).await? else {
            return Ok(None);
        };
        let copies_agree = copies[0] == copies[1];
        // A copy that is not valid has no generation, which is less than any.
        let generation = |copy: usize| copies[copy].as_ref().map(|superblock| superblock.generation);
        let best_copy = if generation(1) > generation(0) { 1 } else { 0 };
        let superblock = copies[best_copy].take().expect("one copy is valid");

        require_bytes(device, superblock.device_blocks * BLOCK_BYTES as u64)?;
        Ok(Some(Self {
            device: device.clone(),
            source: device.clone(),
            legs: Vec::new(),
            superblock,
            weaker_copy: 1 - best_copy,
            copies_agree,
        }))
    }

    /// Writes the first superblock of a device that has been found blank, and checks that the device has kept it.
    pub async fn format(device: &D, superblock: &Superblock) -> Result<Self, OpenError> {
        let disks = unleased_disks(vec![device.clone()])?;
        write_superblock(&disks, 0, superblock, 0).await?;
        match Self::read(device).await? {
            Some(member) if member.superblock == *superblock => Ok(member),
            _ => Err(OpenError::Forgetful(name(device))),
        }
    }
}

/// Returns the two copies if at least one is valid. A damaged or unreadable copy is an error only if neither is valid.
async fn read_copies<D: Device>(device: &D) -> Result<Option<[Option<Superblock>; 2]>, OpenError> {
    let disks = block_disks(device, Arc::new(Lease::unlimited()))?;
    let mut copies = [None, None];
    let mut is_damaged = false;
    let mut read_failure = None;
    for (copy, block) in copies.iter_mut().zip(SUPERBLOCK_COPIES) {
        let read = disks.read(Extent::block(Address::new(0, block)), ()).await;
        match read.map(|buffer| Superblock::decode(&buffer)) {
            Ok(Found::Valid(superblock)) => *copy = Some(superblock),
            Ok(Found::Newer(version)) => {
                let device = name(device);
                return Err(OpenError::NewerFormat { device, version });
            }
            Ok(Found::UnknownFeatures(flags)) => {
                let device = name(device);
                return Err(OpenError::UnknownFeatures { device, flags });
            }
            Ok(Found::Damaged) => is_damaged = true,
            Ok(Found::Nothing) => {}
            Err(error) => read_failure = Some(error),
        }
    }

    if copies.iter().any(Option::is_some) {
        Ok(Some(copies))
    } else if let Some(error) = read_failure {
        Err(error.into())
    } else if is_damaged {
        Err(OpenError::SuperblocksDamaged(name(device)))
    } else {
        Ok(None)
    }
}

/// Writes both copies of the superblock of the device with this index, and starts with `first_copy`.
pub async fn write_superblock<D: Device>(
    disks: &Disks<D>,
    device: usize,
    superblock: &Superblock,
    first_copy: usize,
) -> Result<(), Error> {
    let sector = superblock.encode();
    let address_of = |copy: usize| Address::new(device, SUPERBLOCK_COPIES[copy]);

    disks.write(address_of(first_copy), &sector, ()).await?;
    disks.flush(Barrier::FirstSuperblock, [device]).await?;
    disks.write(address_of(1 - first_copy), &sector, ()).await?;
    disks.flush(Barrier::SecondSuperblock, [device]).await
}
