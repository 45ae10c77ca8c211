//! State that the sessions of one process have in common on one thread.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use crate::peer::ProcessId;

/// A value for each process, which lives for as long as anything holds it.
#[derive(Default)]
pub struct PerProcess<T>(RefCell<HashMap<ProcessId, Weak<T>>>);

impl<T: Default> PerProcess<T> {
    /// The value that a process has, or else a new one.
    pub fn of(&self, pid: ProcessId) -> Rc<T> {
        let mut values = self.0.borrow_mut();
        if let Some(value) = values.get(&pid).and_then(Weak::upgrade) {
            return value;
        }
        values.retain(|_, value| value.strong_count() > 0);
        let value = Rc::default();
        values.insert(pid, Rc::downgrade(&value));
        value
    }
}
