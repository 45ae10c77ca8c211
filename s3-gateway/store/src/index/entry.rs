//! One entry of the index: a head, its content, and when it was last used, in one allocation.

use std::sync::atomic::{AtomicU64, Ordering};

use triomphe::ThinArc;

use crate::format::Head;
use crate::memory::allocated_bytes;
use crate::space::Content;

/// Set beside the last use of an entry whose content was shared when it was made. A field of its own would cost RAM.
const IS_COPY: u64 = 1 << 63;

struct Header {
    content: Content,
    /// A moment of the store's [`UseClock`](super::UseClock), and `IS_COPY`. Nothing else about an entry changes.
    last_use: AtomicU64,
}

/// Clones share the entry, so that every copy of the index sees its use.
#[derive(Clone)]
pub struct Entry(ThinArc<Header, u8>);

impl Entry {
    pub fn new(head: Head<'_>, content: Content, last_use: u64) -> Self {
        let mark = if content.is_shared() { IS_COPY } else { 0 };
        let last_use = AtomicU64::new(last_use | mark);
        Self(ThinArc::from_header_and_slice(
            Header { content, last_use },
            head.as_bytes(),
        ))
    }

    /// The RAM of an entry without its content, if its head has this size.
    pub fn memory_bytes(head_bytes: usize) -> u64 {
        let count_and_length = 2 * size_of::<usize>();
        allocated_bytes(count_and_length + size_of::<Header>() + head_bytes)
    }

    pub fn head(&self) -> Head<'_> {
        Head::of_bytes(&self.0.slice)
    }

    pub fn key(&self) -> &[u8] {
        self.head().key()
    }

    pub fn content(&self) -> &Content {
        &self.0.header.header.content
    }

    fn marked_use(&self) -> &AtomicU64 {
        &self.0.header.header.last_use
    }

    pub fn last_use(&self) -> u64 {
        self.marked_use().load(Ordering::Relaxed) & !IS_COPY
    }

    pub fn set_last_use(&self, moment: u64) {
        let mark = self.marked_use().load(Ordering::Relaxed) & IS_COPY;
        self.marked_use().store(moment & !IS_COPY | mark, Ordering::Relaxed);
    }

    /// Whether another entry may have had the content before this one. Unlike the content's own flag, it never changes.
    pub fn is_copy(&self) -> bool {
        self.marked_use().load(Ordering::Relaxed) & IS_COPY != 0
    }

    /// Whether both entries are one version of a key. Each write makes a new content or a new head.
    pub fn is_same_version(&self, other: &Self) -> bool {
        self.content().identity() == other.content().identity() && self.head() == other.head()
    }

    /// A number that all clones of this entry have, and no other entry while they live.
    pub fn identity(&self) -> usize {
        self.0.heap_ptr().addr()
    }

    /// Reads the entry's reference count. Doing so for many entries in a row lets the processor fetch them side by
    /// side, which it cannot do for changes to their counts.
    pub fn count(&self) -> usize {
        ThinArc::strong_count(&self.0)
    }

    /// As [`Entry::count`], for the bytes that a comparison of keys reads. It returns a number of no meaning.
    pub fn prefetch_key(&self) -> usize {
        const INTO_KEY: usize = 32;
        self.0.slice.get(INTO_KEY).copied().map_or(0, usize::from)
    }
}
