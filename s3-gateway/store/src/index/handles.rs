//! Holding an entry that every request needs, such as a bucket's, without writing to the count that all threads share.

use std::sync::Mutex;

use super::entry::Entry;

/// A thread that serves more buckets than this allows makes some of their handles again and again.
const HANDLES_MAX: usize = 64;

/// An entry behind a second reference count, which is the only one that clones change.
pub type Handle = triomphe::Arc<Entry>;

/// The handles that have been made for one copy of the index, each with the identity of its entry.
#[derive(Default)]
pub struct Handles(Mutex<Vec<(usize, Handle)>>);

impl Handles {
    pub fn of(&self, entry: &Entry) -> Handle {
        let mut handles = self.0.lock().expect("no holder of the lock has panicked");
        if let Some((_, known)) = handles.iter().find(|(identity, _)| *identity == entry.identity()) {
            return known.clone();
        }
        if handles.len() == HANDLES_MAX {
            handles.remove(0);
        }
        let handle = Handle::new(entry.clone());
        handles.push((entry.identity(), handle.clone()));
        handle
    }
}
