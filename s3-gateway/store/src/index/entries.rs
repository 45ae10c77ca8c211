//! The ordered map from heads to contents.
//!
//! An inner node of a map keeps a copy of a map key as the boundary between two leaves, also after that key's entry has
//! been replaced or removed. So a head with long attributes is never a map key, or its attributes would stay in RAM
//! uncounted. Its key stands in for it, and a second map leads from there to the head.
//!
//! Invariants:
//! - A map key is either a head whose attributes are short, or a key alone.
//! - `long_heads` has exactly those keys that stand alone in `contents`.
//! - Only whole heads leave this file.

use std::ops::Bound;

use imbl::OrdMap;

use crate::format::Head;
use crate::space::Content;

/// The most attributes that a map key holds. An object with the usual headers has fewer.
pub(super) const SHORT_ATTRIBUTE_BYTES_MAX: usize = 256;

#[derive(Clone, Default)]
pub(super) struct Entries {
    contents: OrdMap<Head, Content>,
    long_heads: OrdMap<Head, Head>,
}

impl Entries {
    pub fn count(&self) -> usize {
        self.contents.len()
    }

    /// The head that a map key is, or stands in for.
    fn whole<'a>(&'a self, map_key: &'a Head) -> &'a Head {
        if map_key.is_key_only() {
            self.long_heads
                .get(map_key)
                .expect("a key that stands alone has a head")
        } else {
            map_key
        }
    }

    pub fn get(&self, key: &[u8]) -> Option<(&Head, &Content)> {
        let (map_key, content) = self.contents.get_key_value(key)?;
        Some((self.whole(map_key), content))
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.contents.contains_key(key)
    }

    /// The entries from `start` on, in the order of their keys.
    pub fn after(&self, start: Bound<&[u8]>) -> impl Iterator<Item = (&Head, &Content)> + use<'_> {
        let entries = self.contents.range::<_, [u8]>((start, Bound::Unbounded));
        entries.map(|(map_key, content)| (self.whole(map_key), content))
    }

    /// Every content. No head is read for it.
    pub fn contents(&self) -> impl Iterator<Item = &Content> {
        self.contents.values()
    }

    /// Whether a head's key comes after those of all entries.
    pub fn are_all_before(&self, head: &Head) -> bool {
        self.contents.get_max().is_none_or(|(last, _)| last < head)
    }

    /// Adds an entry whose key is not in the map.
    pub fn insert_new(&mut self, head: Head, content: Content) {
        let map_key = if head.attributes().len() > SHORT_ATTRIBUTE_BYTES_MAX {
            let key = head.key_only();
            self.long_heads.insert(key.clone(), head);
            key
        } else {
            head
        };
        let replaced = self.contents.insert(map_key, content);
        debug_assert!(replaced.is_none());
    }

    pub fn remove(&mut self, key: &[u8]) -> Option<(Head, Content)> {
        let (map_key, content) = self.contents.remove_with_key(key)?;
        if !map_key.is_key_only() {
            return Some((map_key, content));
        }
        let head = self.long_heads.remove(key).expect("a key that stands alone has a head");
        Some((head, content))
    }

    pub fn remove_first(&mut self) -> Option<(Head, Content)> {
        let (first, _) = self.contents.get_min()?;
        let first = first.clone();
        self.remove(first.key())
    }

    /// Removes the first entry whose key starts with `prefix`.
    pub fn remove_first_within(&mut self, prefix: &[u8]) -> Option<(Head, Content)> {
        let (first, _) = self.contents.get_next(prefix)?;
        if !first.key().starts_with(prefix) {
            return None;
        }
        let first = first.clone();
        self.remove(first.key())
    }
}
