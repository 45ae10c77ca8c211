//! What all encoders and decoders share.

use bytes::{Buf, TryGetError};

/// A superblock and a mark each fit in the smallest sector that a device may have, so neither is torn.
pub const SECTOR_BYTES: usize = 512;
/// A sector ends in the checksum of all its other bytes.
pub const SECTOR_CHECKSUM_OFFSET: usize = SECTOR_BYTES - 4;

/// The CRC32C of some bytes.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Writes the checksum at the end of a sector.
pub fn seal_sector(sector: &mut [u8; SECTOR_BYTES]) {
    let (contents, trailer) = sector.split_at_mut(SECTOR_CHECKSUM_OFFSET);
    trailer.copy_from_slice(&checksum(contents).to_le_bytes());
}

/// Whether the first sector of a block passes its checksum.
pub fn is_sector_intact(block: &[u8]) -> bool {
    let (contents, mut trailer) = block.split_at(SECTOR_CHECKSUM_OFFSET);
    checksum(contents) == trailer.get_u32_le()
}

/// Converts a number that a stated limit keeps small to a narrower type.
pub fn narrow<T: TryFrom<U>, U>(value: U) -> T {
    match T::try_from(value) {
        Ok(narrowed) => narrowed,
        Err(_) => panic!("a limit should have kept this number in range"),
    }
}

/// Says what is wrong with bytes that pass their checksum and still make no sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

const ENDS_EARLY: Malformed = Malformed("a record ends early");

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        ENDS_EARLY
    }
}

/// Takes so many bytes off the front of the input.
pub fn take<'a>(input: &mut &'a [u8], bytes: usize) -> Result<&'a [u8], Malformed> {
    input.split_off(..bytes).ok_or(ENDS_EARLY)
}

/// Takes a field of a fixed size off the front of an input that is known to be long enough.
pub fn take_array<const BYTES: usize>(input: &mut &[u8]) -> [u8; BYTES] {
    let mut field = [0; BYTES];
    input.copy_to_slice(&mut field);
    field
}
