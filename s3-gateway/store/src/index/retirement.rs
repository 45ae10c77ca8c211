//! Freeing the copies of the index that readers no longer get.

use std::collections::LinkedList;
use std::sync::{Arc, Mutex, Weak};

use super::root::{Index, Trail};
use crate::slice::Work;
use crate::space::Litter;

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
