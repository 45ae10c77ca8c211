//! The ordered index. It is a persistent tree: a copy costs nothing and never changes, which is all that readers,
//! pending commits and checkpoints need to stay out of each other's way.

use std::ops::Bound;

use imbl::OrdMap;
use kantele_runtime::yield_now;

use crate::content::Content;
use crate::format::{Fingerprint, Head, Malformed, Record};

/// Entries that one slice of a long job handles before it lets others run.
pub const ENTRIES_PER_SLICE: usize = 64;

#[derive(Clone, Default)]
pub struct Index {
    entries: OrdMap<Head, Content>,
    /// The size of a checkpoint of it.
    pub bytes: u64,
    pub objects: u64,
}

fn verified(content: Content, fingerprint: Fingerprint) -> Result<Content, Malformed> {
    let agrees = Fingerprint::of([&content]) == fingerprint;
    agrees
        .then_some(content)
        .ok_or(Malformed("a record names a version that is not there"))
}

impl Index {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, key: &[u8]) -> Option<(&Head, &Content)> {
        self.entries.get_key_value(key)
    }

    pub fn after(&self, start: Bound<&[u8]>) -> impl Iterator<Item = (&Head, &Content)> + use<'_> {
        self.entries.range::<_, [u8]>((start, Bound::Unbounded))
    }

    /// The entries whose keys start with `prefix` and go on with something that is not below `from`.
    pub fn within(&self, prefix: Vec<u8>, from: &[u8]) -> impl Iterator<Item = (&Head, &Content)> + use<'_> {
        self.after(Bound::Included(&[&prefix, from].concat()))
            .take_while(move |(head, _)| head.key().starts_with(&prefix))
    }

    /// `pieces` carries a checkpoint's pieces over to the record that gathers them.
    pub fn apply(&mut self, record: Record, pieces: &mut Vec<Content>) -> Result<(), Malformed> {
        let content_of = |key: &[u8]| {
            self.entries
                .get(key)
                .ok_or(Malformed("a record names an entry that is not there"))
        };
        match record {
            Record::Put(head, content) => self.insert(head, content),
            Record::Remove(key) => drop(self.remove(&key)),
            Record::RemovePrefix(prefix) => {
                let heads: Vec<Head> = self.within(prefix, &[]).map(|(head, _)| head.clone()).collect();
                heads.iter().for_each(|head| drop(self.remove(head.key())));
            }
            Record::Join(head, fingerprint, sources) => {
                let sources = sources
                    .iter()
                    .map(|key| content_of(key))
                    .collect::<Result<Vec<_>, _>>()?;
                if sources.iter().any(|source| source.is_joined()) {
                    return Err(Malformed("a record joins what is joined already"));
                }
                self.insert(head, verified(Content::join(sources), fingerprint)?);
            }
            Record::Relabel(head, fingerprint) => {
                let content = verified(content_of(head.key())?.clone(), fingerprint)?;
                self.insert(head, content);
            }
            Record::Piece(content) => pieces.push(content),
            Record::Gather(head, count) => {
                let pieces = std::mem::take(pieces);
                if pieces.len() != count as usize {
                    return Err(Malformed("an object lacks some of its parts"));
                }
                self.insert(head, Content::join(&pieces));
            }
        }
        Ok(())
    }

    fn insert(&mut self, head: Head, content: Content) {
        let (bytes, is_object) = (
            Record::checkpoint_bytes(&head, Some(&content)),
            crate::catalog::is_object(&head),
        );
        // The map does not say which head it keeps for a key that it has, so a known key is put in afresh.
        let known = self.entries.get_max().is_some_and(|(last, _)| *last >= head) && self.entries.contains_key(&head);
        if known {
            self.remove(head.key());
        }
        self.entries.insert(head, content);
        self.bytes += bytes;
        self.objects += u64::from(is_object);
    }

    fn remove(&mut self, key: &[u8]) -> Option<(Head, Content)> {
        let (head, content) = self.entries.remove_with_key(key)?;
        self.bytes -= Record::checkpoint_bytes(&head, Some(&content));
        self.objects -= u64::from(crate::catalog::is_object(&head));
        Some((head, content))
    }

    /// Taking a copy apart entry by entry spreads the cost of freeing it.
    pub fn pop_first(&mut self) -> Option<(Head, Content)> {
        let first = self.entries.get_min()?.0.clone();
        self.remove(first.key())
    }

    pub async fn drop_in_slices(mut self) {
        while std::iter::from_fn(|| self.pop_first()).take(ENTRIES_PER_SLICE).count() > 0 {
            yield_now().await;
        }
    }
}
