//! The keys that tell the children of a branch apart. They are packed, so that a search misses the cache seldom, and
//! shared, so that copying a branch does not copy them.
//!
//! Invariants:
//! - All separators start with the same `shared_bytes`, and the digest of each is the eight bytes behind those.

use std::cmp::Ordering;

use triomphe::ThinArc;

use crate::format::narrow;

/// The children of a branch. The simulator's stores have few entries, and should get deep trees too.
pub const CHILDREN_MAX: usize = if cfg!(test) { 8 } else { 24 };
const SEPARATORS_MAX: usize = CHILDREN_MAX - 1;
const DIGEST_BYTES: usize = size_of::<u64>();

/// The order of the fields puts those that every search reads before the bytes of the first separator.
#[repr(C)]
struct Header {
    /// Where in the bytes each separator ends.
    ends: [u32; SEPARATORS_MAX],
    count: u16,
    shared_bytes: u16,
    /// Most searches compare only these numbers. Those beyond `count` are the highest that there is.
    digests: [u64; SEPARATORS_MAX],
}

/// Keys in ascending order. Child `n` has the keys from separator `n - 1` on, and below separator `n`.
#[derive(Clone)]
pub struct Separators(ThinArc<Header, u8>);

/// The first bytes as a number, padded with zeros. A lower digest means lower bytes, and an equal one nothing.
fn digest(bytes: &[u8]) -> u64 {
    if let Some(first) = bytes.first_chunk() {
        return u64::from_be_bytes(*first);
    }
    let mut padded = [0; DIGEST_BYTES];
    padded[..bytes.len()].copy_from_slice(bytes);
    u64::from_be_bytes(padded)
}

fn common_bytes(one: &[u8], other: &[u8]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}

impl Separators {
    pub fn of(keys: &[&[u8]]) -> Self {
        debug_assert!(keys.is_sorted_by(|before, after| before < after));
        let shared_bytes = match keys {
            [first, .., last] => common_bytes(first, last),
            _ => 0,
        };
        let mut header = Header {
            ends: [0; SEPARATORS_MAX],
            count: narrow(keys.len()),
            shared_bytes: narrow(shared_bytes),
            digests: [u64::MAX; SEPARATORS_MAX],
        };
        let mut end = 0;
        for (index, key) in keys.iter().enumerate() {
            end += key.len();
            header.ends[index] = narrow(end);
            header.digests[index] = digest(&key[shared_bytes..]);
        }
        Self(ThinArc::from_header_and_slice(header, &keys.concat()))
    }

    fn header(&self) -> &Header {
        &self.0.header.header
    }

    fn get(&self, index: usize) -> &[u8] {
        let ends = &self.header().ends;
        let start = if index == 0 { 0 } else { ends[index - 1] };
        &self.0.slice[start as usize..ends[index] as usize]
    }

    pub fn to_vec(&self) -> Vec<&[u8]> {
        let mut keys = Vec::with_capacity(2 * CHILDREN_MAX);
        keys.extend((0..self.header().count.into()).map(|index| self.get(index)));
        keys
    }

    /// The index of the child that would have this key.
    pub fn child_for(&self, key: &[u8]) -> usize {
        let header = self.header();
        let count = usize::from(header.count);
        let shared = &self.0.slice[..header.shared_bytes.into()];
        let (start, rest) = key.split_at(key.len().min(shared.len()));
        match start.cmp(shared) {
            Ordering::Less => return 0,
            Ordering::Greater => return count,
            Ordering::Equal => {}
        }

        // Counting has no branch that the processor could guess wrong.
        let wanted = digest(rest);
        let below = header.digests.iter().filter(|&&digest| digest < wanted).count();
        let alike = header.digests[below..count]
            .iter()
            .take_while(|&&digest| digest == wanted);
        let mut candidates = below..below + alike.count();
        while !candidates.is_empty() {
            let middle = candidates.start.midpoint(candidates.end);
            if self.get(middle) <= key {
                candidates.start = middle + 1;
            } else {
                candidates.end = middle;
            }
        }
        candidates.start
    }

    /// Reads a word of each cache line that a search or a clone needs, and returns a number of no meaning.
    pub fn prefetch(&self) -> usize {
        let digests = self.header().digests.iter().step_by(7);
        let of_digests = digests.fold(0, |sum, digest| sum ^ digest).count_ones() as usize;
        let of_bytes = self.0.slice.get(2 * DIGEST_BYTES).copied().map_or(0, usize::from);
        ThinArc::strong_count(&self.0) ^ of_digests ^ of_bytes
    }
}

/// The shortest key that is above `below`, and not above `above`.
pub fn between(below: &[u8], above: &[u8]) -> Vec<u8> {
    debug_assert!(below < above);
    above[..=common_bytes(below, above)].to_vec()
}
