//! What travels in the rings, and scatter lists.

use crate::{field, put};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Range {
    /// In the client's address space.
    pub address: u64,
    pub bytes: u64,
    pub device_offset: u64,
}

impl Range {
    pub const BYTES: usize = 24;

    #[inline]
    pub fn decode(bytes: &[u8]) -> Self {
        let word = |offset| u64::from_le_bytes(field(bytes, offset));
        Self {
            address: word(0),
            bytes: word(8),
            device_offset: word(16),
        }
    }

    #[inline]
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        put(&mut bytes, 0, &self.address.to_le_bytes());
        put(&mut bytes, 8, &self.bytes.to_le_bytes());
        put(&mut bytes, 16, &self.device_offset.to_le_bytes());
        bytes
    }
}

/// What comes before the ranges of a scatter list.
pub struct ScatterHeader {
    pub ranges: u32,
}

impl ScatterHeader {
    pub const BYTES: usize = 8;
    const MAGIC: u32 = 0x6f69_6d6d;

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        (u32::from_le_bytes(field(bytes, 4)) == Self::MAGIC).then(|| Self {
            ranges: u32::from_le_bytes(field(bytes, 0)),
        })
    }

    pub fn encode(&self) -> [u8; Self::BYTES] {
        (u64::from(Self::MAGIC) << 32 | u64::from(self.ranges)).to_le_bytes()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    Read = b'R',
    Write = b'W',
    Nothing = b'0',
    /// Of the extension, like `Unmap`.
    Flush = b'F',
    Unmap = b'U',
    Unknown = b'?',
}

impl From<u8> for Opcode {
    #[inline]
    fn from(letter: u8) -> Self {
        match letter {
            b'R' => Self::Read,
            b'W' => Self::Write,
            b'0' => Self::Nothing,
            b'F' => Self::Flush,
            b'U' => Self::Unmap,
            _ => Self::Unknown,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Submission {
    /// For a scatter list, where the list itself lies.
    pub range: Range,
    pub opcode: Opcode,
    pub is_scatter: bool,
    pub token: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[repr(i64)]
pub enum Failure {
    #[error("cancelled")]
    Cancelled = -10,
    #[error("internal error")]
    Internal = -11,
    #[error("too much in flight; retry later")]
    RetryLater = -12,
    #[error("refused: the export is read-only, or the server cannot use the buffer")]
    Permanent = -13,
    #[error("a range is empty, not aligned to blocks, or outside the device or its buffer")]
    BadParameters = -14,
    #[error("the device failed")]
    DeviceFault = -15,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub token: u64,
    /// The request's total byte count.
    pub result: Result<u64, Failure>,
}

/// An entry of a ring: `N` bytes, and then a word whose first byte says that the slot is used.
pub trait Entry<const N: usize> {
    fn decode(bytes: &[u8; N]) -> Self;
    fn encode(&self) -> [u8; N];
}

const SCATTER_FLAG: u8 = 1 << 2;

impl Entry<48> for Submission {
    #[inline]
    fn decode(bytes: &[u8; 48]) -> Self {
        let opcode = match Opcode::from(bytes[28]) {
            Opcode::Flush | Opcode::Unmap => Opcode::Unknown,
            stock => stock,
        };
        let token = u64::from_le_bytes(field(bytes, 40));
        Self {
            range: Range::decode(bytes),
            opcode,
            is_scatter: bytes[30] & SCATTER_FLAG != 0,
            token,
        }
    }

    #[inline]
    fn encode(&self) -> [u8; 48] {
        let mut bytes = [0; 48];
        put(&mut bytes, 0, &self.range.encode());
        bytes[28] = self.opcode as u8;
        bytes[30] = if self.is_scatter { SCATTER_FLAG } else { 0 };
        put(&mut bytes, 40, &self.token.to_le_bytes());
        bytes
    }
}

impl Completion {
    #[inline]
    pub(crate) fn from_code(token: u64, code: u64) -> Self {
        use Failure::*;
        let code = code.cast_signed();
        let failure = |_| {
            let known = [Cancelled, RetryLater, Permanent, BadParameters, DeviceFault];
            known
                .into_iter()
                .find(|&failure| failure as i64 == code)
                .unwrap_or(Internal)
        };
        Self {
            token,
            result: u64::try_from(code).map_err(failure),
        }
    }
}

impl Entry<16> for Completion {
    #[inline]
    fn decode(bytes: &[u8; 16]) -> Self {
        Self::from_code(u64::from_le_bytes(field(bytes, 0)), u64::from_le_bytes(field(bytes, 8)))
    }

    #[inline]
    fn encode(&self) -> [u8; 16] {
        let code = self.result.map_or_else(|failure| failure as i64, u64::cast_signed);
        let mut bytes = [0; 16];
        put(&mut bytes, 0, &self.token.to_le_bytes());
        put(&mut bytes, 8, &code.to_le_bytes());
        bytes
    }
}
