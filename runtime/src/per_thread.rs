//! A handle that any thread may hold, to values that never leave their threads.
//!
//! Invariants:
//! - No two handles have the same id, so the value under an id has the type of that id's handle.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

thread_local! {
    /// This thread's values, by the id of their handle.
    static VALUES: RefCell<BTreeMap<u64, Rc<dyn Any>>> = const { RefCell::new(BTreeMap::new()) };
}

/// A separate value for each thread. Each thread that has set a value must also take it.
pub struct PerThread<T> {
    id: u64,
    value: PhantomData<fn() -> T>,
}

impl<T> Default for PerThread<T> {
    fn default() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            value: PhantomData,
        }
    }
}

impl<T: 'static> PerThread<T> {
    /// Sets this thread's value.
    pub fn set(&self, value: Rc<T>) {
        // The old value's destructor may use other handles, so it runs after the borrow.
        let previous = VALUES.with_borrow_mut(|values| values.insert(self.id, value));
        drop(previous);
    }

    /// This thread's value, if it has set one.
    pub fn get(&self) -> Option<Rc<T>> {
        let value = VALUES.with_borrow(|values| values.get(&self.id).cloned())?;
        Some(Self::downcast(value))
    }

    /// Removes this thread's value.
    pub fn take(&self) -> Option<Rc<T>> {
        let value = VALUES.with_borrow_mut(|values| values.remove(&self.id))?;
        Some(Self::downcast(value))
    }

    fn downcast(value: Rc<dyn Any>) -> Rc<T> {
        value.downcast().expect("only this handle sets values under its id")
    }
}
