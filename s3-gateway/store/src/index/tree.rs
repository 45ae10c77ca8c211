//! The ordered index. It is a persistent tree: a copy costs nothing and never changes, which is all that readers,
//! pending commits and checkpoints need to stay out of each other's way.
//!
//! Invariants:
//! - The totals are the sums over all entries, so they are zero in an empty index.
//! - No extent belongs to two entries, except between a `Join` and the removal of its sources in the same commit.
//! - The pieces of a joined content are not joined themselves.

use std::collections::LinkedList;
use std::ops::Bound;
use std::sync::{Arc, Mutex, Weak};

use kantele_runtime::yield_now;

use super::entries::Entries;
use super::footprint::Footprint;
use crate::format::{Fingerprint, Head, KeyList, Malformed, Record, key};
use crate::slice::{Slice, Work};
use crate::space::{Content, Joiner, Litter, Space, Sweeper};

const NO_SUCH_ENTRY: Malformed = Malformed("a record names an entry that is not there");

#[cfg(test)]
thread_local! {
    static LOOKUPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[derive(Clone, Default)]
pub struct Index {
    entries: Entries,
    /// What all entries take, on disk and in RAM.
    footprint: Footprint,
    /// The entries that are objects.
    objects: u64,
}

impl Index {
    /// The number of buckets, objects, uploads and parts together.
    pub fn entries(&self) -> u64 {
        self.entries.count() as u64
    }

    pub fn objects(&self) -> u64 {
        self.objects
    }

    /// The size of a checkpoint of this index.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.footprint.checkpoint_bytes
    }

    /// The RAM that this index takes.
    pub fn memory_bytes(&self) -> u64 {
        self.footprint.memory_bytes
    }

    pub fn get(&self, key: &[u8]) -> Option<(&Head, &Content)> {
        #[cfg(test)]
        LOOKUPS.set(LOOKUPS.get() + 1);
        self.entries.get(key)
    }

    /// How often this thread has called [`Index::get`].
    #[cfg(test)]
    pub fn lookups_on_this_thread() -> usize {
        LOOKUPS.get()
    }

    /// The entries from `start` on, in the order of their keys.
    pub fn after(&self, start: Bound<&[u8]>) -> impl Iterator<Item = (&Head, &Content)> + use<'_> {
        self.entries.after(start)
    }

    /// The content of every entry.
    pub fn contents(&self) -> impl Iterator<Item = &Content> {
        self.entries.contents()
    }

    /// The entries whose keys start with `prefix` and go on with something that is not below `from`.
    pub fn within(&self, prefix: Vec<u8>, from: &[u8]) -> impl Iterator<Item = (&Head, &Content)> + use<'_> {
        let start = [&prefix, from].concat();
        let entries = self.after(Bound::Included(&start));
        entries.take_while(move |(head, _)| head.key().starts_with(&prefix))
    }

    /// Applies a record of the log, in slices if it is large. A record that fails changes nothing.
    ///
    /// Whoever keeps an earlier copy of this index gives a trail, and later retires the trail with that copy.
    pub async fn apply(
        &mut self,
        record: Record<Content>,
        slice: &mut Slice,
        trail: Option<&mut Trail>,
    ) -> Result<(), Malformed> {
        let work = match record {
            Record::Put(head, content) => self.insert(head, content),
            Record::Remove(key) => {
                self.remove(&key);
                Work::UPDATE
            }
            Record::RemovePrefix(prefix) => {
                self.remove_prefix(prefix, slice, trail).await;
                Work::LOOKUP
            }
            Record::Join(head, fingerprint, sources) => {
                let content = self.join(&sources, slice).await?;
                require_fingerprint(&content, fingerprint)?;
                self.insert(head, content)
            }
            Record::Relabel(head, fingerprint) => {
                let (_, content) = self.get(head.key()).ok_or(NO_SUCH_ENTRY)?;
                require_fingerprint(content, fingerprint)?;
                self.insert(head, content.clone())
            }
            Record::Piece(_) | Record::Gather(..) => unreachable!("a checkpoint's reader gathers the pieces itself"),
        };
        slice.spend(work).await;
        Ok(())
    }

    /// The contents of the named entries, one after the other.
    async fn join(&self, sources: &KeyList, slice: &mut Slice) -> Result<Content, Malformed> {
        let mut joiner = Joiner::with_capacity(sources.iter().len());
        for key in sources.iter() {
            let (_, source) = self.get(key).ok_or(NO_SUCH_ENTRY)?;
            if source.is_joined() {
                return Err(Malformed("a record joins what is joined already"));
            }
            joiner.push(source.clone());
            slice.spend(Work::LOOKUP).await;
        }
        Ok(joiner.finish())
    }

    async fn remove_prefix(&mut self, prefix: Vec<u8>, slice: &mut Slice, mut trail: Option<&mut Trail>) {
        while let Some((head, content)) = self.entries.remove_first_within(&prefix) {
            self.subtract_from_totals(&head, &content);
            if let Some(trail) = &mut trail {
                trail.note_removal(self);
            }
            slice.spend(Work::REMOVAL_IN_A_ROW).await;
        }
    }

    /// Sets an entry, and returns how much work that was.
    pub(super) fn insert(&mut self, head: Head, content: Content) -> Work {
        // A checkpoint's entries come in order, and need no search for an older version.
        let is_appended = self.entries.are_all_before(&head);
        // A removal copies the nodes on its way even if it finds nothing.
        if !is_appended && self.entries.contains(head.key()) {
            self.remove(head.key());
        }
        self.footprint += Footprint::of(&head, &content);
        self.objects += u64::from(is_object(&head));
        self.entries.insert_new(head, content);
        if is_appended { Work::APPEND } else { Work::UPDATE }
    }

    fn remove(&mut self, key: &[u8]) {
        if let Some((head, content)) = self.entries.remove(key) {
            self.subtract_from_totals(&head, &content);
        }
    }

    /// Takes note that an entry has been removed.
    fn subtract_from_totals(&mut self, head: &Head, content: &Content) {
        self.footprint -= Footprint::of(head, content);
        self.objects -= u64::from(is_object(head));
        debug_assert_eq!(self.entries() == 0, self.footprint == Footprint::default());
    }

    /// Removes the first entry. Taking a copy apart entry by entry spreads the cost of freeing that copy.
    pub fn pop_first(&mut self) -> Option<(Head, Content)> {
        let (head, content) = self.entries.remove_first()?;
        self.subtract_from_totals(&head, &content);
        Some((head, content))
    }

    /// Frees an index, of which this may be the last copy, without holding up the thread.
    pub async fn drop_in_slices(mut self, space: &Space) {
        let _sweeper = Sweeper::new(space.litter.clone());
        let mut slice = Slice::default();
        while self.pop_first().is_some() {
            slice.spend(Work::UPDATE).await;
            space.litter.sweep(&mut slice).await;
        }
    }
}

fn is_object(head: &Head) -> bool {
    head.key()[0] == key::OBJECT
}

fn require_fingerprint(content: &Content, fingerprint: Fingerprint) -> Result<(), Malformed> {
    if content.fingerprint() != fingerprint {
        return Err(Malformed("a record names a version that is not there"));
    }
    Ok(())
}

/// The copies that an index went through in a large removal, a slice's worth of entries apart.
///
/// Dropping the copy from before the removal would free all that was removed, at once. While the trail exists it frees
/// only the first slice's entries, since the trail's first copy holds the rest; and so on along the trail.
#[derive(Default)]
pub struct Trail {
    /// The oldest comes first. A vector would be moved as it grows, which takes long when it is large.
    copies: LinkedList<Index>,
    removals_since_last_copy: usize,
}

impl Trail {
    /// The simulator's uploads have few parts, and should leave a trail too.
    const REMOVALS_PER_COPY: usize = if cfg!(test) { 2 } else { 128 };

    /// Takes note that an entry has been removed, which has left this index.
    fn note_removal(&mut self, index: &Index) {
        self.removals_since_last_copy += 1;
        if self.removals_since_last_copy == Self::REMOVALS_PER_COPY {
            self.removals_since_last_copy = 0;
            self.copies.push_back(index.clone());
        }
    }

    /// Undoes the removal, a slice at a time. The copy from after the removal has been dropped.
    pub async fn drop_newest_first(mut self) {
        while !self.copies.is_empty() {
            yield_now().await;
            self.copies.pop_back();
        }
    }
}

/// Copies of an index that wait to be dropped, the oldest first. It is empty for good once the last has been taken.
type RetiredCopies = Mutex<LinkedList<Index>>;

/// Frees the copies of an index that are no longer published. A trail goes to the litter, so nobody waits for it.
///
/// A trail's copies also hold what later groups remove, and its last copy would free all of that at once. So while a
/// trail is in the litter, the copies that are retired after it join its end.
#[derive(Default)]
pub struct Retirement {
    in_litter: Weak<RetiredCopies>,
}

impl Retirement {
    /// Retires the copy from before a group, and the trail that the group has left.
    pub fn retire(&mut self, replaced: Index, mut trail: Trail, litter: &Litter) {
        if let Some(in_litter) = self.in_litter.upgrade() {
            let mut copies = in_litter.lock().expect("no holder of the lock has panicked");
            // One copy goes for the one that comes, so that no stream of groups can outrun the sweeper.
            if let Some(oldest) = copies.pop_front() {
                copies.push_back(replaced);
                copies.append(&mut trail.copies);
                drop(copies);
                drop(oldest);
                return;
            }
        }

        drop(replaced);
        self.in_litter = Weak::new();
        if trail.copies.is_empty() {
            return;
        }
        let copies = Arc::new(Mutex::new(trail.copies));
        self.in_litter = Arc::downgrade(&copies);
        litter.leave(std::iter::from_fn(move || {
            let oldest = copies.lock().expect("no holder of the lock has panicked").pop_front()?;
            drop(oldest);
            Some(Work::WHOLE_SLICE)
        }));
    }
}
