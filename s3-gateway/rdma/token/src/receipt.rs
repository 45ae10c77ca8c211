//! A digest of what a GET has sent by RDMA, with which the client can tell that it arrived.
//!
//! The client's NIC reports nothing of an RDMA WRITE, so without one the client has only the server's word. The hash
//! is XXH3, because a CRC is the same for all pages that end in their own CRC, and so for a window's stale ones too.

use std::ops::Range;

use twox_hash::XxHash3_128;

/// The request's header, which names a [`Scope`].
pub const REQUEST_HEADER: &str = "x-kantele-rdma-check";
/// The response's header, which carries what [`Receipt::finish`] returns.
pub const RESPONSE_HEADER: &str = "x-kantele-rdma-digest";
/// The length of each hashed end. It holds a whole packet of the largest MTU, wherever packets begin.
const END_BYTES: u64 = 8 << 10;

/// Which of the bytes that were sent are hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    All,
    /// The first and the last 8 KiB.
    Ends,
}

impl Scope {
    pub fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Ends => "ends",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::All, Self::Ends].into_iter().find(|scope| scope.name() == name)
    }

    /// The hashed spans of a payload of `bytes` bytes, in order. The spans do not overlap, and may be empty.
    pub fn spans(self, bytes: u64) -> [Range<u64>; 2] {
        let head_end = match self {
            Self::All => bytes,
            Self::Ends => bytes.min(END_BYTES),
        };
        let tail_start = bytes.saturating_sub(END_BYTES).max(head_end);
        [0..head_end, tail_start..bytes]
    }
}

/// The digest of one payload, as far as its bytes have been added.
pub struct Receipt {
    spans: [Range<u64>; 2],
    hash: Box<XxHash3_128>,
}

impl Receipt {
    pub fn new(scope: Scope, bytes: u64) -> Self {
        Self {
            spans: scope.spans(bytes),
            hash: Box::default(),
        }
    }

    /// Takes the bytes from `offset` of the window on. Calls come in order, and may leave out what is not hashed.
    pub fn add(&mut self, offset: u64, data: &[u8]) {
        let nearest_index = |position: u64| {
            let distance = usize::try_from(position.saturating_sub(offset)).unwrap_or(usize::MAX);
            distance.min(data.len())
        };
        for span in &self.spans {
            let start = nearest_index(span.start);
            let end = nearest_index(span.end);
            self.hash.write(&data[start..end]);
        }
    }

    /// The digest, as 32 hex digits.
    pub fn finish(&self) -> String {
        format!("{:032x}", self.hash.finish_128())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_is_that_of_the_scopes_bytes_however_they_are_cut() {
        let mut random = fastrand::Rng::with_seed(5);
        for bytes in [0, 1, 8192, 8193, 16_384, 16_385, 100_000] {
            let data: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(bytes).collect();
            let ends = if bytes <= 16_384 {
                data.clone()
            } else {
                [&data[..8192], &data[bytes - 8192..]].concat()
            };
            for (scope, hashed) in [(Scope::All, &data), (Scope::Ends, &ends)] {
                let mut receipt = Receipt::new(scope, bytes as u64);
                let piece_bytes = random.usize(1..20_000);
                for (index, piece) in data.chunks(piece_bytes).enumerate() {
                    receipt.add((index * piece_bytes) as u64, piece);
                }
                assert_eq!(
                    receipt.finish(),
                    format!("{:032x}", XxHash3_128::oneshot(hashed)),
                    "{scope:?} of {bytes}"
                );
            }
        }
    }

    #[test]
    fn no_bytes_have_xxh3s_published_value() {
        assert_eq!(Receipt::new(Scope::All, 0).finish(), "99aa06d3014798d86001c324468d497f");
    }
}
