//! The ordered index. It is a persistent tree: a copy costs nothing and never changes, which is all that readers,
//! pending commits and checkpoints need to stay out of each other's way.
//!
//! Invariants:
//! - The totals are the sums over all entries, so they are zero in an empty index.
//! - Entries that have an extent in common have one content, which is marked as shared. The exception is between a
//!   `Join` and the removal of its sources in the same commit.
//! - The pieces of a joined content are not joined themselves.

use super::entry::Entry;
use super::footprint::Footprint;
use super::ledger::Ledger;
use super::tree::{Insertion, Leaves, Oldest, Settled, Tree, Walk};
use super::uses::UseClock;
use crate::format::{Fingerprint, Head, KeyList, Malformed, Record, key};
use crate::slice::{Slice, Work};
use crate::space::{Content, Joiner, Litter, Space, Sweeper};

const NO_SUCH_ENTRY: Malformed = Malformed("a record names an entry that is not there");
/// Once settling has freed so many entries, it leaves the others to the litter. The simulator's should get there too.
const FREED_BY_SETTLING_MAX: usize = if cfg!(test) { 4 } else { 128 };

#[cfg(test)]
thread_local! {
    static LOOKUPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[derive(Clone, Default)]
pub struct Index {
    tree: Tree,
    ledger: Ledger,
    entries: u64,
    /// What all entries take, on disk and in RAM.
    footprint: Footprint,
    /// The entries that are objects.
    objects: u64,
}

impl Index {
    /// The number of entries, of all kinds together.
    pub fn entries(&self) -> u64 {
        self.entries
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

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        #[cfg(test)]
        LOOKUPS.set(LOOKUPS.get() + 1);
        self.tree.get(key)
    }

    pub fn get_many<K: AsRef<[u8]>>(&self, keys: &[K]) -> impl Iterator<Item = Option<&Entry>> + use<'_, K> {
        self.tree.get_many(keys)
    }

    /// Brings into the processor's cache what changes to a few dozen keys will need, and returns the work of that.
    pub fn prepare_for(&self, keys: &[&[u8]]) -> Work {
        let replaced: Vec<&Entry> = self.tree.get_many(keys).flatten().collect();
        let sizes = replaced.iter().map(|entry| entry.content().bytes());
        std::hint::black_box(sizes.fold(0, u64::wrapping_add));
        Work::LOOKUP.times(keys.len())
    }

    /// Lets go of what changes have replaced since this index was last copied. Call it once that copy is gone, or else
    /// it takes longer. Many entries are left to the litter, so that nobody waits for their freeing.
    pub async fn settle(&mut self, litter: &Litter, slice: &mut Slice) {
        let mut freed = 0;
        let mut left_over = Vec::new();
        while let Some(Settled { mut work, removed }) = self.tree.settle_some() {
            if freed < FREED_BY_SETTLING_MAX {
                freed += removed.len();
                work = work.plus(free(removed));
            } else if !removed.is_empty() {
                left_over.push(removed);
            }
            slice.spend(work).await;
        }
        if !left_over.is_empty() {
            litter.leave(left_over.into_iter().map(free));
        }
    }

    /// How often this thread has called [`Index::get`].
    #[cfg(test)]
    pub fn lookups_on_this_thread() -> usize {
        LOOKUPS.get()
    }

    /// All entries, in the order of their keys.
    pub fn all(&self) -> Walk<'_> {
        self.tree.walk_from(&[])
    }

    /// The entries whose keys start with `prefix` and go on with something that is not below `from`.
    pub fn within(&self, prefix: Vec<u8>, from: &[u8]) -> impl Iterator<Item = &Entry> + use<'_> {
        let entries = self.tree.walk_from(&[&prefix, from].concat());
        entries.take_while(move |entry| entry.key().starts_with(&prefix))
    }

    /// The object of a bucket that was used least recently.
    pub fn oldest_object(&mut self, bucket_id: u64) -> Oldest {
        let start = key::scope(key::OBJECT, bucket_id);
        // No key has this byte, since it is not UTF-8.
        let end = [&start[..], &[0xff]].concat();
        self.tree.oldest(&start, &end)
    }

    /// Applies a record of the log, in slices if it is large. A record that fails changes nothing.
    ///
    /// The committer gives the moment of use for new entries, and a mount does not.
    pub async fn apply(
        &mut self,
        record: Record<'_, Content>,
        slice: &mut Slice,
        now: Option<u64>,
    ) -> Result<(), Malformed> {
        let (head, content) = match record {
            Record::Put(head, content) => (head, content),
            Record::Remove(key) => {
                self.remove(key);
                slice.spend(Work::UPDATE).await;
                return Ok(());
            }
            Record::RemovePrefix(prefix) => {
                self.remove_prefix(&prefix, slice).await;
                return Ok(());
            }
            Record::Join(head, fingerprint, sources) => {
                let content = self.join(&sources, slice).await?;
                require_fingerprint(&content, fingerprint)?;
                (head, content)
            }
            Record::Relabel(head, fingerprint) => (head, self.content_of(head.key(), fingerprint)?),
            Record::Move(head, fingerprint, source) => {
                let content = self.content_to_link(head, source, fingerprint)?;
                self.remove(source);
                (head, content)
            }
            Record::Share(head, fingerprint, source) => {
                let content = self.content_to_link(head, source, fingerprint)?;
                content.mark_shared();
                (head, content)
            }
            Record::Piece(_) | Record::Gather(..) | Record::PutShared(..) | Record::GatherShared(..) => {
                unreachable!("a checkpoint's reader takes these records itself")
            }
        };
        slice.spend(self.insert(head, content, now)).await;
        Ok(())
    }

    /// The content that a record means by a key and a fingerprint.
    fn content_of(&self, key: &[u8], fingerprint: Fingerprint) -> Result<Content, Malformed> {
        let content = self.get(key).ok_or(NO_SUCH_ENTRY)?.content();
        require_fingerprint(content, fingerprint)?;
        Ok(content.clone())
    }

    /// As [`Index::content_of`], for a content that goes to another key. Only objects do: parts are never shared.
    fn content_to_link(&self, head: Head<'_>, source: &[u8], fingerprint: Fingerprint) -> Result<Content, Malformed> {
        if head.kind() != key::OBJECT || source.first() != Some(&key::OBJECT) {
            return Err(Malformed("a record moves or shares what is no object"));
        }
        self.content_of(source, fingerprint)
    }

    /// The contents of the named entries, one after the other.
    async fn join(&self, sources: &KeyList, slice: &mut Slice) -> Result<Content, Malformed> {
        let mut joiner = Joiner::with_capacity(sources.iter().len());
        for key in sources.iter() {
            let source = self.get(key).ok_or(NO_SUCH_ENTRY)?.content();
            if source.is_joined() {
                return Err(Malformed("a record joins what is joined already"));
            }
            joiner.push(source.clone());
            slice.spend(Work::LOOKUP).await;
        }
        Ok(joiner.finish())
    }

    async fn remove_prefix(&mut self, prefix: &[u8], slice: &mut Slice) {
        let first_of = |tree: &Tree| tree.walk_from(prefix).next().cloned();
        while let Some(first) = first_of(&self.tree).filter(|first| first.key().starts_with(prefix)) {
            self.remove(first.key());
            slice.spend(Work::REMOVAL_IN_A_ROW).await;
        }
        slice.spend(Work::LOOKUP).await;
    }

    /// Sets an entry, and returns how much work that was. `now` is as for [`Index::apply`].
    pub(super) fn insert(&mut self, head: Head<'_>, content: Content, now: Option<u64>) -> Work {
        let footprint = Footprint::of(head, &content);
        let last_use = now.unwrap_or_else(|| UseClock::before_mount(head.modified_ms()));
        let entry = Entry::new(head, content, last_use);
        self.entries += 1;
        self.objects += u64::from(head.kind() == key::OBJECT);
        self.footprint += footprint;
        self.ledger.add(&entry, footprint);
        match self.tree.insert(entry) {
            Insertion::Appended => return Work::APPEND,
            Insertion::Added => {}
            Insertion::Replaced(old) => self.subtract_from_totals(&old),
        }
        Work::UPDATE
    }

    pub fn remove(&mut self, key: &[u8]) {
        if let Some(entry) = self.tree.remove(key) {
            self.subtract_from_totals(&entry);
        }
    }

    /// Takes note that an entry has been removed or replaced.
    fn subtract_from_totals(&mut self, entry: &Entry) {
        let footprint = Footprint::of_entry(entry);
        self.entries -= 1;
        self.objects -= u64::from(entry.head().kind() == key::OBJECT);
        self.footprint -= footprint;
        self.ledger.subtract(entry, footprint);
        debug_assert_eq!(self.entries == 0, self.footprint == Footprint::default());
    }

    /// All entries, leaf by leaf. Each leaf that is dropped frees what only this copy of the index still held there.
    pub fn into_leaves(self) -> Leaves {
        self.tree.into_leaves()
    }

    /// Frees an index, of which this may be the last copy, without holding up the thread.
    pub async fn drop_in_slices(self, space: &Space) {
        drop_leaves_in_slices(self.into_leaves(), space).await;
    }
}

/// As [`Index::drop_in_slices`], for what is left of an index that has been taken apart.
pub async fn drop_leaves_in_slices(leaves: Leaves, space: &Space) {
    let _sweeper = Sweeper::new(space.litter.clone());
    let mut slice = Slice::default();
    for leaf in leaves {
        let work = Work::UPDATE.times(leaf.len());
        drop(leaf);
        slice.spend(work).await;
        space.litter.sweep(&mut slice).await;
    }
}

/// Drops entries, and returns the most work that this can have been.
fn free(entries: Vec<Entry>) -> Work {
    Work::UPDATE.times(entries.len())
}

fn require_fingerprint(content: &Content, fingerprint: Fingerprint) -> Result<(), Malformed> {
    if content.fingerprint() != fingerprint {
        return Err(Malformed("a record names a version that is not there"));
    }
    Ok(())
}
