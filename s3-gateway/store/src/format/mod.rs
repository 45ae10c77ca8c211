//! The bytes on disk, as `docs/store-format.md` lays them out. Integers are little-endian.

mod batch;
mod directory;
mod mark;
mod record;
mod superblock;

pub use batch::BatchHeader;
pub use directory::{Directory, Frame, Link};
pub use mark::{Mark, Process};
pub use record::{Fingerprint, Head, Record};
pub use superblock::{Found, LogPosition, Superblock};

use bytes::{Buf, BufMut, TryGetError};

pub const VERSION: u32 = 1;
/// The unit of allocation, whatever the device's own block size.
pub const BLOCK_BYTES: usize = 4096;
/// Apart, so that one bad spot of the medium does not take both.
pub const SUPERBLOCK_COPIES: [u64; 2] = [0, 16];
/// On device 0.
pub const HEARTBEAT_BLOCK: u64 = 8;
pub const CLAIM_BLOCK: u64 = 9;
/// Holds nothing. It is written to find out whether a device takes writes.
pub const PROBE_BLOCK: u64 = 10;
pub const RESERVED_BLOCKS: u64 = 32;

/// No sequence or generation gets this far, so one that was read can be counted up without overflow.
pub const COUNTER_MAX: u64 = 1 << 62;

pub type StoreId = [u8; 16];

pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

pub fn blocks_for(bytes: u64) -> u64 {
    bytes.div_ceil(BLOCK_BYTES as u64)
}

/// For lengths that a stated limit keeps small.
pub fn narrow<T: TryFrom<U>, U>(value: U) -> T {
    T::try_from(value).unwrap_or_else(|_| panic!("a limit should have kept this number in range"))
}

/// Bytes that pass their checksum and still make no sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self("a record ends early")
    }
}

fn take<'a>(input: &mut &'a [u8], bytes: usize) -> Result<&'a [u8], Malformed> {
    input.split_off(..bytes).ok_or(Malformed("a record ends early"))
}

/// A block of one of the store's devices: the device in the top 16 bits, the block in the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(u64);

impl Address {
    const BLOCK_BITS: u32 = 48;
    pub const BLOCKS_MAX: u64 = 1 << Self::BLOCK_BITS;

    pub fn new(device: usize, block: u64) -> Self {
        Self((device as u64) << Self::BLOCK_BITS | block)
    }

    pub fn device(self) -> usize {
        (self.0 >> Self::BLOCK_BITS) as usize
    }

    pub fn block(self) -> u64 {
        self.0 % Self::BLOCKS_MAX
    }

    pub fn byte_offset(self) -> u64 {
        self.block() * BLOCK_BYTES as u64
    }

    pub fn plus(self, blocks: u64) -> Self {
        Self(self.0.wrapping_add(blocks))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    pub start: Address,
    pub blocks: u32,
}

impl Extent {
    const ENCODED_BYTES: usize = 12;

    pub fn block(start: Address) -> Self {
        Self { start, blocks: 1 }
    }

    pub fn bytes(self) -> usize {
        self.blocks as usize * BLOCK_BYTES
    }

    fn encode(self, output: &mut impl BufMut) {
        output.put_u64_le(self.start.0);
        output.put_u32_le(self.blocks);
    }

    fn decode(input: &mut &[u8]) -> Result<Self, Malformed> {
        let extent = Self {
            start: Address(input.try_get_u64_le()?),
            blocks: input.try_get_u32_le()?,
        };
        if extent.blocks == 0 {
            Err(Malformed("an extent is empty"))
        } else {
            Ok(extent)
        }
    }
}
