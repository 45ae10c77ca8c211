//! What travels in the rings, and scatter lists.

use crate::fields::{field, put};

/// A span of the client's memory, and the place on the device that it is read from or written to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Range {
    /// The start of the memory, in the client's address space.
    pub address: u64,
    pub bytes: u64,
    pub device_offset: u64,
}

impl Range {
    /// The size of an encoded range.
    pub const BYTES: usize = 24;

    /// Reads the range at the start of `bytes`.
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
    /// How many ranges follow.
    pub ranges: u32,
}

impl ScatterHeader {
    pub const BYTES: usize = 8;
    const MAGIC: u32 = 0x6f69_6d6d;

    /// Reads a header, or returns `None` if the magic number is missing.
    pub fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        if u32::from_le_bytes(field(bytes, 4)) != Self::MAGIC {
            return None;
        }
        let ranges = u32::from_le_bytes(field(bytes, 0));
        Some(Self { ranges })
    }

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        put(&mut bytes, 0, &self.ranges.to_le_bytes());
        put(&mut bytes, 4, &Self::MAGIC.to_le_bytes());
        bytes
    }
}

/// What a submission asks for. It travels as a letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    Read = b'R',
    Write = b'W',
    /// A request that succeeds without reaching the device.
    Nothing = b'0',
    /// Only the extension has flushes.
    Flush = b'F',
    /// Only the extension has unmaps.
    Unmap = b'U',
    /// Any other letter.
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

/// A request, as the client puts it in the submission ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Submission {
    /// The data to move or, with `is_scatter`, where the scatter list lies.
    pub range: Range,
    pub opcode: Opcode,
    pub is_scatter: bool,
    /// The client's name for the request, which comes back in the completion.
    pub token: u64,
}

/// Why a request failed, with the code that travels.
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

impl Failure {
    /// The failure that a negative code stands for. A code that is not known counts as an internal error.
    fn from_code(code: i64) -> Self {
        let known = [
            Self::Cancelled,
            Self::RetryLater,
            Self::Permanent,
            Self::BadParameters,
            Self::DeviceFault,
        ];
        let found = known.into_iter().find(|&failure| failure as i64 == code);
        found.unwrap_or(Self::Internal)
    }
}

/// The end of a request, as the server puts it in the completion ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The token of the submission.
    pub token: u64,
    /// A success carries the request's total byte count.
    pub result: Result<u64, Failure>,
}

impl Completion {
    /// Reads the two words that a completion is in both kinds of ring.
    #[inline]
    pub(crate) fn from_words([token, code]: [u64; 2]) -> Self {
        let result = match code.cast_signed() {
            0.. => Ok(code),
            negative => Err(Failure::from_code(negative)),
        };
        Self { token, result }
    }

    #[inline]
    pub(crate) fn to_words(self) -> [u64; 2] {
        let code = match self.result {
            Ok(bytes) => bytes,
            Err(failure) => (failure as i64).cast_unsigned(),
        };
        [self.token, code]
    }
}

/// An entry of a stock ring. Its slot has these `N` bytes, and then a word whose first byte says that the slot is used.
pub trait StockEntry<const N: usize> {
    fn decode(bytes: &[u8; N]) -> Self;
    fn encode(&self) -> [u8; N];
}

pub const STOCK_SUBMISSION_BYTES: usize = 48;
pub const STOCK_COMPLETION_BYTES: usize = 16;

// The fields of a stock submission that follow its range.
const OPCODE_OFFSET: usize = 28;
const FLAGS_OFFSET: usize = 30;
const TOKEN_OFFSET: usize = 40;
const SCATTER_FLAG: u8 = 1 << 2;

impl StockEntry<STOCK_SUBMISSION_BYTES> for Submission {
    #[inline]
    fn decode(bytes: &[u8; STOCK_SUBMISSION_BYTES]) -> Self {
        let opcode = match Opcode::from(bytes[OPCODE_OFFSET]) {
            // The extension's letters mean nothing in a stock ring.
            Opcode::Flush | Opcode::Unmap => Opcode::Unknown,
            stock => stock,
        };
        Self {
            range: Range::decode(bytes),
            opcode,
            is_scatter: bytes[FLAGS_OFFSET] & SCATTER_FLAG != 0,
            token: u64::from_le_bytes(field(bytes, TOKEN_OFFSET)),
        }
    }

    #[inline]
    fn encode(&self) -> [u8; STOCK_SUBMISSION_BYTES] {
        let mut bytes = [0; STOCK_SUBMISSION_BYTES];
        put(&mut bytes, 0, &self.range.encode());
        bytes[OPCODE_OFFSET] = self.opcode as u8;
        bytes[FLAGS_OFFSET] = if self.is_scatter { SCATTER_FLAG } else { 0 };
        put(&mut bytes, TOKEN_OFFSET, &self.token.to_le_bytes());
        bytes
    }
}

impl StockEntry<STOCK_COMPLETION_BYTES> for Completion {
    #[inline]
    fn decode(bytes: &[u8; STOCK_COMPLETION_BYTES]) -> Self {
        let token = u64::from_le_bytes(field(bytes, 0));
        let code = u64::from_le_bytes(field(bytes, 8));
        Self::from_words([token, code])
    }

    #[inline]
    fn encode(&self) -> [u8; STOCK_COMPLETION_BYTES] {
        let [token, code] = self.to_words();
        let mut bytes = [0; STOCK_COMPLETION_BYTES];
        put(&mut bytes, 0, &token.to_le_bytes());
        put(&mut bytes, 8, &code.to_le_bytes());
        bytes
    }
}
