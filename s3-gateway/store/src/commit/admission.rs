//! Whether the index may grow by a change's records. A change that only removes entries is never refused here.

use crate::error::Error;
use crate::format::Record;
use crate::index::{Footprint, Index};
use crate::space::Content;

/// How large the index may get. An index that is larger already, as a mount may find it, can still shrink.
#[derive(Clone, Copy)]
pub struct IndexLimits {
    pub entries_max: u64,
    pub memory_bytes_max: u64,
}

impl IndexLimits {
    /// Fails if the records would take the index past a limit, or further past it. Otherwise returns the most that they
    /// add to a checkpoint, for which the caller must find space.
    pub(super) fn admit(self, index: &Index, records: &[Record<Content>]) -> Result<u64, Error> {
        let mut checkpoint_growth = 0;
        for record in records {
            match record {
                Record::Put(head, content) => {
                    let added = Footprint::of(head, content);
                    let replaced = || index.get(head.key());
                    if index.entries() >= self.entries_max && replaced().is_none() {
                        return Err(Error::TooManyEntries(self.entries_max));
                    }
                    self.require_memory(index, added, || {
                        replaced().map(|(head, content)| Footprint::of(head, content))
                    })?;
                    checkpoint_growth += added.checkpoint_bytes;
                }
                Record::Relabel(head, _) => {
                    let added = Footprint::of_head(head);
                    self.require_memory(index, added, || {
                        index.get(head.key()).map(|(head, _)| Footprint::of_head(head))
                    })?;
                    checkpoint_growth += added.checkpoint_bytes;
                }
                // The object takes the place of its upload and its parts, which were admitted. To refuse it would
                // save next to no RAM, and would strand all their data.
                Record::Join(head, ..) => checkpoint_growth += Footprint::of_head(head).checkpoint_bytes,
                Record::Remove(_) | Record::RemovePrefix(_) => {}
                Record::Piece(_) | Record::Gather(..) => unreachable!("only a checkpoint has these records"),
            }
        }
        Ok(checkpoint_growth)
    }

    /// Fails if an entry would make the index larger, and leave it above its limit on RAM. Finding what the entry
    /// replaces takes a lookup, so that is done only near the limit.
    fn require_memory(
        self,
        index: &Index,
        added: Footprint,
        find_replaced: impl FnOnce() -> Option<Footprint>,
    ) -> Result<(), Error> {
        if index.memory_bytes() + added.memory_bytes <= self.memory_bytes_max {
            return Ok(());
        }
        let replaced = find_replaced().unwrap_or_default();
        let bytes_after = index.memory_bytes() + added.memory_bytes - replaced.memory_bytes;
        if bytes_after > index.memory_bytes() && bytes_after > self.memory_bytes_max {
            return Err(Error::IndexFull {
                limit_bytes: self.memory_bytes_max,
            });
        }
        Ok(())
    }
}
