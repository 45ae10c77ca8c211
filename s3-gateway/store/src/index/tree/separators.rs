//! The keys that tell the children of a branch apart. They are packed, so that a search misses the cache seldom, and
//! shared, so that copying a branch does not copy them.

use arrayvec::ArrayVec;
use triomphe::Arc;

use crate::format::narrow;

/// The children of a branch. The simulator's stores have few entries, and should get deep trees too.
pub const CHILDREN_MAX: usize = if cfg!(test) { 8 } else { 24 };

/// Keys in ascending order. Child `n` has the keys from separator `n - 1` on, and below separator `n`.
#[derive(Clone)]
pub struct Separators {
    bytes: Arc<[u8]>,
    /// Where in `bytes` each separator ends.
    ends: ArrayVec<u32, { CHILDREN_MAX - 1 }>,
}

impl Separators {
    pub fn of(keys: &[&[u8]]) -> Self {
        debug_assert!(keys.is_sorted_by(|before, after| before < after));
        let mut end = 0;
        let end_of = |key: &&[u8]| {
            end += key.len();
            narrow::<u32, _>(end)
        };
        Self {
            ends: keys.iter().map(end_of).collect(),
            bytes: keys.concat().into(),
        }
    }

    pub fn get(&self, index: usize) -> &[u8] {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.bytes[start as usize..self.ends[index] as usize]
    }

    pub fn to_vec(&self) -> Vec<&[u8]> {
        let mut keys = Vec::with_capacity(2 * CHILDREN_MAX);
        keys.extend((0..self.ends.len()).map(|index| self.get(index)));
        keys
    }

    /// The index of the child that would have this key.
    pub fn child_for(&self, key: &[u8]) -> usize {
        let mut candidates = 0..self.ends.len();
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
}

/// The shortest key that is above `below`, and not above `above`.
pub fn between(below: &[u8], above: &[u8]) -> Vec<u8> {
    debug_assert!(below < above);
    let common = below.iter().zip(above).take_while(|(one, other)| one == other).count();
    above[..=common].to_vec()
}
