//! A handle that any thread may hold, to values that never leave their threads.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

thread_local! {
    static VALUES: RefCell<BTreeMap<u64, Rc<dyn Any>>> = const { RefCell::new(BTreeMap::new()) };
}

/// Each thread that has set a value must also take it.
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
    pub fn set(&self, value: Rc<T>) {
        drop(VALUES.with_borrow_mut(|values| values.insert(self.id, value)));
    }

    pub fn get(&self) -> Option<Rc<T>> {
        VALUES
            .with_borrow(|values| values.get(&self.id).cloned())?
            .downcast()
            .ok()
    }

    pub fn take(&self) -> Option<Rc<T>> {
        VALUES
            .with_borrow_mut(|values| values.remove(&self.id))?
            .downcast()
            .ok()
    }
}
