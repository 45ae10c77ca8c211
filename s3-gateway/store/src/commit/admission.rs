//! Whether the index may grow by a change's records. A change that only removes entries is never refused here.

use crate::error::Error;
use crate::format::{Head, Record, key};
use crate::index::{Entry, Footprint, Index};
use crate::space::Content;

/// The slack is this fraction of the limit on RAM, and at least `SLACK_BYTES_MIN`.
const SLACK_FRACTION: u64 = 64;
/// Enough for the longest attributes of a bucket, and for the most extents of an upload.
const SLACK_BYTES_MIN: u64 = 2 << 20;

/// How large the index may get. An index that is larger already, as a mount may find it, can still shrink.
#[derive(Clone, Copy)]
pub struct IndexLimits {
    entries_max: u64,
    memory_bytes_max: u64,
    /// The limit for changes that a full store should still take, though they may add a little: a bucket's settings,
    /// a rename, and an overwrite that is larger only by its extents.
    memory_bytes_with_slack: u64,
}

impl IndexLimits {
    /// The limits for an index that a mount has loaded. If it is beyond the limit on RAM, the slack starts at its size.
    pub fn new(entries_max: u64, memory_bytes_max: u64, loaded: &Index) -> Self {
        let slack_bytes = SLACK_BYTES_MIN.max(memory_bytes_max / SLACK_FRACTION);
        let full_bytes = memory_bytes_max.max(loaded.memory_bytes());
        Self {
            entries_max,
            memory_bytes_max,
            memory_bytes_with_slack: full_bytes.saturating_add(slack_bytes),
        }
    }

    /// Fails if the records would take the index past a limit, or further past it. Otherwise returns the most that they
    /// add to a checkpoint, for which the caller must find space.
    pub fn admit(self, index: &Index, records: &[Record<'_, Content>]) -> Result<u64, Error> {
        let mut checkpoint_growth = 0;
        for record in records {
            let added = match record {
                Record::Put(head, content) => self.admit_put(index, *head, content)?,
                Record::Share(head, _, source) => self.admit_put(index, *head, named(index, source).content())?,
                Record::Relabel(head, _) => self.admit_relabel(index, *head)?,
                Record::Move(head, _, source) => self.admit_move(index, *head, named(index, source))?,
                // The object takes the place of its upload and its parts, which were admitted. To refuse it would
                // save next to no RAM, and would strand all their data.
                Record::Join(head, ..) => Footprint::of_head(*head),
                Record::Remove(_) | Record::RemovePrefix(_) => Footprint::default(),
                Record::Piece(_) | Record::Gather(..) | Record::PutShared(..) | Record::GatherShared(..) => {
                    unreachable!("only a checkpoint has these records")
                }
            };
            checkpoint_growth += added.checkpoint_bytes;
        }
        Ok(checkpoint_growth)
    }

    /// Fails if the index lacks this key, and has no room for an entry with it, whatever that entry's content.
    pub fn require_room_for_key(self, index: &Index, key: &[u8], attribute_bytes: usize) -> Result<(), Error> {
        let added_bytes = Footprint::head_memory_bytes(key, attribute_bytes) + Content::MEMORY_BYTES_MIN;
        match self.require_room_for_new_entry(index, added_bytes) {
            // Cached objects give way.
            Err(refusal) if index.get(key).is_none() && index.ledger().cached().count == 0 => Err(refusal),
            _ => Ok(()),
        }
    }

    /// Returns the entry's footprint. Finding what the entry replaces takes a lookup, so that is done only at a limit.
    fn admit_put(self, index: &Index, head: Head<'_>, content: &Content) -> Result<Footprint, Error> {
        let added = Footprint::of(head, content);
        let Err(refusal) = self.require_room_for_new_entry(index, added.memory_bytes) else {
            return Ok(added);
        };
        // A full store must take the settings that empty it.
        if head.kind() == key::SETTINGS {
            let old = index.get(head.key()).map(Footprint::of_entry).unwrap_or_default();
            self.require_room_to_replace(index, old, added, self.memory_bytes_with_slack)?;
            return Ok(added);
        }
        let Some(old) = index.get(head.key()) else {
            return Err(refusal);
        };
        // How many extents an upload gets is not its client's choice.
        let is_no_larger = head.bytes() <= old.head().bytes() && content.bytes() <= old.content().bytes();
        let bytes_max = if is_no_larger {
            self.memory_bytes_with_slack
        } else {
            self.memory_bytes_max
        };
        self.require_room_to_replace(index, Footprint::of_entry(old), added, bytes_max)?;
        Ok(added)
    }

    /// Returns the new head's footprint.
    fn admit_relabel(self, index: &Index, head: Head<'_>) -> Result<Footprint, Error> {
        let added = Footprint::of_head(head);
        let old_head = named(index, head.key()).head();
        // A bucket's attributes say who may write to it.
        let bytes_max = if head.kind() == key::BUCKET {
            self.memory_bytes_with_slack
        } else {
            self.memory_bytes_max
        };
        self.require_room_to_replace(index, Footprint::of_head(old_head), added, bytes_max)?;
        Ok(added)
    }

    /// Returns what the new head takes beyond the old one.
    fn admit_move(self, index: &Index, head: Head<'_>, source: &Entry) -> Result<Footprint, Error> {
        let old = Footprint::of_head(source.head());
        let new = Footprint::of_head(head);
        self.require_room_to_replace(index, old, new, self.memory_bytes_with_slack)?;
        Ok(Footprint {
            checkpoint_bytes: new.checkpoint_bytes.saturating_sub(old.checkpoint_bytes),
            memory_bytes: new.memory_bytes.saturating_sub(old.memory_bytes),
        })
    }

    /// How much of the tighter limit the index takes, in percent, but for the objects of caches.
    pub fn lasting_percent(self, index: &Index) -> u64 {
        let cached = index.ledger().cached();
        let of_entries = 100 * (index.entries() - cached.count) / self.entries_max.max(1);
        let of_memory = 100 * (index.memory_bytes() - cached.footprint.memory_bytes) / self.memory_bytes_max.max(1);
        of_entries.max(of_memory)
    }

    fn require_room_for_new_entry(self, index: &Index, added_bytes: u64) -> Result<(), Error> {
        if index.entries() >= self.entries_max {
            return Err(Error::TooManyEntries(self.entries_max));
        }
        if index.memory_bytes() + added_bytes > self.memory_bytes_max {
            return Err(self.index_full());
        }
        Ok(())
    }

    /// Fails if a replacement would make the index larger, and leave it above `bytes_max`.
    fn require_room_to_replace(
        self,
        index: &Index,
        old: Footprint,
        new: Footprint,
        bytes_max: u64,
    ) -> Result<(), Error> {
        let bytes_after = index.memory_bytes() + new.memory_bytes - old.memory_bytes;
        if bytes_after > index.memory_bytes() && bytes_after > bytes_max {
            return Err(self.index_full());
        }
        Ok(())
    }

    fn index_full(self) -> Error {
        Error::IndexFull {
            limit_bytes: self.memory_bytes_max,
        }
    }
}

/// The entry that a record names.
fn named<'a>(index: &'a Index, key: &[u8]) -> &'a Entry {
    index.get(key).expect("the record was decided against this index")
}
