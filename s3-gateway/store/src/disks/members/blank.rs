//! Telling a blank device from one that holds someone's data, without reading all of it.

use futures_util::{StreamExt, stream};
use kantele_runtime::{Device, yield_now};

use super::device::{METADATA_BUFFERS, blocks, legs, name, require_bytes, unleased_disks};
use crate::disks::io::Disks;
use crate::error::OpenError;
use crate::format::{Address, BLOCK_BYTES, Extent, Frame, RESERVED_BLOCKS, narrow};
use crate::limits::DEVICE_BYTES_MIN;

/// A sample is what one buffer holds.
const SAMPLE_BLOCKS: u64 = (Frame::BYTES_MAX / BLOCK_BYTES) as u64;
/// A device is blank if this many samples at each of its ends read as zeros, and those spread between them do too.
const END_SAMPLES: u64 = 256;
const MIDDLE_SAMPLES: u64 = 512;
/// The simulator's devices are tiny, so that it wraps the log and fills the store often.
const NEW_DEVICE_BYTES_MIN: u64 = if cfg!(test) {
    2 * RESERVED_BLOCKS * BLOCK_BYTES as u64
} else {
    DEVICE_BYTES_MIN
};

/// Fails unless the device is large enough for a store, and blank. A mirror must be blank on each leg.
pub async fn require_blank<D: Device>(device: &D) -> Result<(), OpenError> {
    require_bytes(device, NEW_DEVICE_BYTES_MIN)?;
    let mut sources = legs(device)?;
    if sources.is_empty() {
        sources.push(device.clone());
    }
    for source in sources {
        let disks = unleased_disks(vec![source.clone()])?;
        disks.close_on_error(require_zeros(&disks, &source)).await?;
    }
    Ok(())
}

/// The places to look at on a device of so many blocks, in ascending order.
fn samples(device_blocks: u64) -> impl Iterator<Item = Extent> {
    // The device is cut into slots of one sample each.
    let slots = device_blocks.div_ceil(SAMPLE_BLOCKS);
    let middle_start = END_SAMPLES.min(slots);
    let middle_end = slots.saturating_sub(END_SAMPLES).max(middle_start);
    let stride = (middle_end - middle_start).div_ceil(MIDDLE_SAMPLES).max(1);
    let middle = (middle_start..middle_end).step_by(narrow(stride));

    let sampled_slots = (0..middle_start).chain(middle).chain(middle_end..slots);
    sampled_slots.map(move |slot| {
        let start = slot * SAMPLE_BLOCKS;
        Extent {
            start: Address::new(0, start),
            blocks: narrow(SAMPLE_BLOCKS.min(device_blocks - start)),
        }
    })
}

async fn require_zeros<D: Device>(disks: &Disks<D>, device: &D) -> Result<(), OpenError> {
    let reads = stream::iter(samples(blocks(device))).map(async |sample| (sample, disks.read(sample, ()).await));
    let mut reads = std::pin::pin!(reads.buffered(METADATA_BUFFERS));
    while let Some((sample, read)) = reads.next().await {
        let buffer = read?;
        if let Some(position) = first_nonzero(&buffer[..sample.bytes()]) {
            return Err(OpenError::NotBlank {
                device: name(device),
                offset: sample.start.byte_offset() + position as u64,
            });
        }
        yield_now().await;
    }
    Ok(())
}

fn first_nonzero(bytes: &[u8]) -> Option<usize> {
    // This pass has no early exit, so it is vectorised. Nearly every sample ends with it.
    let bits_seen = bytes.iter().fold(0, |seen, byte| seen | byte);
    if bits_seen == 0 {
        return None;
    }
    bytes.iter().position(|&byte| byte != 0)
}
