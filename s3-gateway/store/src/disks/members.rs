//! Which devices make up a store: reading and writing their superblocks, and telling blank ones from all others.

use std::sync::{Arc, RwLock};

use futures_util::{StreamExt, stream};
use kantele_runtime::{BufferPool, Device, yield_now};

use super::io::{Barrier, Devices, Disks};
use crate::format::{
    Address, BLOCK_BYTES, Extent, Found, Frame, PROBE_BLOCK, RESERVED_BLOCKS, SUPERBLOCK_COPIES, Superblock, narrow,
};
use crate::limits::DEVICE_BYTES_MIN;
use crate::{Error, Lease, OpenError};

const METADATA_BUFFERS: usize = 4;
/// A device is blank if it reads as zeros in this many places at each end, and in as many again spread between them.
const BLANK_SAMPLES: u64 = 256;

/// With buffers of their own, so that commits never wait for a client to release one.
pub fn metadata_disks<D: Device>(devices: Devices<D>, lease: Arc<Lease>) -> Result<Disks<D>, OpenError> {
    let pool = BufferPool::new(D::allocate(METADATA_BUFFERS * Frame::BYTES_MAX)?, Frame::BYTES_MAX);
    Ok(Disks::new(devices, pool, lease)?)
}

/// For the time before a mount, in which no lease limits I/O.
pub fn unleased_disks<D: Device>(devices: Vec<D>) -> Result<Disks<D>, OpenError> {
    metadata_disks(Arc::new(RwLock::new(devices)), Arc::new(Lease::unlimited()))
}

/// For one block of one device at a time.
pub fn block_disks<D: Device>(device: &D, lease: Arc<Lease>) -> Result<Disks<D>, OpenError> {
    let pool = BufferPool::new(D::allocate(BLOCK_BYTES)?, BLOCK_BYTES);
    Ok(Disks::new(Arc::new(RwLock::new(vec![device.clone()])), pool, lease)?)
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

/// Empty unless the device is a mirror with several legs in service.
pub fn legs<D: Device>(device: &D) -> Result<Vec<D>, Error> {
    let legs = device
        .legs()
        .map_err(|cause| Error::io("open a leg of", name(device), cause))?;
    Ok(if legs.len() > 1 { legs } else { Vec::new() })
}

pub fn name<D: Device>(device: &D) -> String {
    device.info().name.clone()
}

pub fn blocks<D: Device>(device: &D) -> u64 {
    (device.info().bytes() / BLOCK_BYTES as u64).min(Address::BLOCKS_MAX - 1)
}

pub fn require_bytes<D: Device>(device: &D, needed: u64) -> Result<(), OpenError> {
    let (bytes, block_bytes) = (device.info().bytes(), device.info().block_bytes);
    if !BLOCK_BYTES.is_multiple_of(block_bytes as usize) {
        return Err(OpenError::BlockSize {
            device: name(device),
            block_bytes,
        });
    }
    if bytes < needed {
        Err(OpenError::TooSmall {
            device: name(device),
            bytes,
            needed,
        })
    } else {
        Ok(())
    }
}

pub async fn require_blank<D: Device>(device: &D) -> Result<(), OpenError> {
    // The simulator's devices are tiny, so that it wraps the log and fills the store often.
    require_bytes(
        device,
        if cfg!(test) {
            2 * RESERVED_BLOCKS * BLOCK_BYTES as u64
        } else {
            DEVICE_BYTES_MIN
        },
    )?;
    let legs = legs(device)?;
    for source in if legs.is_empty() {
        std::slice::from_ref(device)
    } else {
        &legs
    } {
        let disks = unleased_disks(vec![source.clone()])?;
        disks.close_on_error(require_zeros(&disks, source)).await?;
    }
    Ok(())
}

async fn require_zeros<D: Device>(disks: &Disks<D>, device: &D) -> Result<(), OpenError> {
    let blocks = blocks(device);
    let sample_blocks = (Frame::BYTES_MAX / BLOCK_BYTES) as u64;
    let slots = blocks.div_ceil(sample_blocks);
    let middle = BLANK_SAMPLES.min(slots)..slots.saturating_sub(BLANK_SAMPLES).max(BLANK_SAMPLES.min(slots));
    let stride = (middle.end - middle.start).div_ceil(2 * BLANK_SAMPLES).max(1);
    let samples = (0..middle.start)
        .chain(middle.clone().step_by(narrow(stride)))
        .chain(middle.end..slots);

    let reads = stream::iter(samples).map(async |slot| {
        let start = slot * sample_blocks;
        let extent = Extent {
            start: Address::new(0, start),
            blocks: narrow(sample_blocks.min(blocks - start)),
        };
        disks.read(extent, ()).await.map(|buffer| (extent, buffer))
    });
    let mut reads = std::pin::pin!(reads.buffered(METADATA_BUFFERS));
    while let Some((extent, buffer)) = reads.next().await.transpose()? {
        let bytes = &buffer[..extent.bytes()];
        if bytes.iter().fold(0, |seen, byte| seen | byte) != 0 {
            let offset = extent.start.byte_offset() + bytes.iter().take_while(|&&byte| byte == 0).count() as u64;
            return Err(OpenError::NotBlank {
                device: name(device),
                offset,
            });
        }
        yield_now().await;
    }
    Ok(())
}

pub struct Member<D> {
    pub device: D,
    /// What a mount reads: the device, or the leg of a mirror that is furthest ahead.
    pub source: D,
    pub legs: Vec<D>,
    pub superblock: Superblock,
    /// The copy to overwrite first: the other one is known to be good.
    pub weaker_copy: usize,
    pub copies_agree: bool,
}

impl<D: Device> Member<D> {
    pub async fn read(device: &D) -> Result<Option<Self>, OpenError> {
        require_bytes(device, RESERVED_BLOCKS * BLOCK_BYTES as u64)?;
        let disks = block_disks(device, Arc::new(Lease::unlimited()))?;
        let (mut copies, mut trouble) = ([None, None], None);
        for (copy, block) in copies.iter_mut().zip(SUPERBLOCK_COPIES) {
            let read = disks.read(Extent::block(Address::new(0, block)), ()).await;
            match read.map(|buffer| Superblock::decode(&buffer)) {
                Ok(Found::Valid(superblock)) => *copy = Some(superblock),
                Ok(Found::Newer(version)) => {
                    return Err(OpenError::NewerFormat {
                        device: name(device),
                        version,
                    });
                }
                Ok(Found::Damaged) => trouble = trouble.or(Some(OpenError::SuperblocksDamaged(name(device)))),
                Ok(Found::Nothing) => {}
                Err(error) => trouble = Some(error.into()),
            }
        }
        let copies_agree = copies[0] == copies[1];
        let generation = |copy: &Option<Superblock>| copy.as_ref().map(|superblock| superblock.generation);
        let best = usize::from(generation(&copies[1]) > generation(&copies[0]));
        let Some(superblock) = copies[best].take() else {
            return trouble.map_or(Ok(None), Err);
        };
        require_bytes(device, superblock.device_blocks * BLOCK_BYTES as u64)?;
        let (device, source) = (device.clone(), device.clone());
        Ok(Some(Self {
            device,
            source,
            legs: Vec::new(),
            superblock,
            weaker_copy: 1 - best,
            copies_agree,
        }))
    }

    /// The device has passed [`require_blank`].
    pub async fn format(device: &D, superblock: &Superblock) -> Result<Self, OpenError> {
        write_superblock(&unleased_disks(vec![device.clone()])?, 0, superblock, 0).await?;
        let member = Self::read(device)
            .await?
            .filter(|member| member.superblock == *superblock);
        member.ok_or_else(|| OpenError::Forgetful(name(device)))
    }
}

/// One copy is durable before the other is touched, and both are before anything relies on the new contents.
pub async fn write_superblock<D: Device>(
    disks: &Disks<D>,
    device: usize,
    superblock: &Superblock,
    first_copy: usize,
) -> Result<(), Error> {
    for (copy, barrier) in [
        (first_copy, Barrier::FirstSuperblock),
        (1 - first_copy, Barrier::SecondSuperblock),
    ] {
        disks
            .write(Address::new(device, SUPERBLOCK_COPIES[copy]), &superblock.encode(), ())
            .await?;
        disks.flush(barrier, [device]).await?;
    }
    Ok(())
}

/// Puts members in the order of their indexes, and checks that they are one whole store. The last may be a device
/// whose addition was interrupted: it has its superblock, but device 0 does not list it yet.
pub fn arrange<D: Device>(mut members: Vec<Member<D>>, given: &[D]) -> Result<Vec<Member<D>>, OpenError> {
    members.sort_by_key(|member| member.superblock.device_index);
    let missing = |index| OpenError::Missing {
        index,
        given: given.iter().map(name).collect(),
    };
    let pair = |member: &Member<D>, other: &Member<D>| (name(&member.device), name(&other.device));
    let first = &members[0];
    for member in &members[1..] {
        let same_history = member
            .superblock
            .tags
            .iter()
            .zip(&first.superblock.tags)
            .all(|(own, listed)| own == listed);
        if member.superblock.store_id != first.superblock.store_id || !same_history {
            let (device, other) = pair(member, first);
            return Err(OpenError::Foreign { device, other });
        }
    }
    for (index, member) in members.iter().enumerate() {
        if member.superblock.device_index < index {
            let (device, other) = pair(&members[index - 1], member);
            return Err(OpenError::Duplicate { device, other });
        } else if member.superblock.device_index > index {
            return Err(missing(index));
        }
    }
    if members.len() < first.superblock.tags.len() {
        Err(missing(members.len()))
    } else {
        Ok(members)
    }
}
