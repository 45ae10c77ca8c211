//! State that a forked child must neither use nor drop: its threads are gone, and its connections are the parent's.

use std::sync::{Arc, Mutex};

use pyo3::Python;

/// A value that belongs to the process that made it. In any other, it is leaked.
pub struct Owned<T> {
    process: u32,
    /// `None` only while this is being dropped.
    value: Option<T>,
}

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        Self {
            process: std::process::id(),
            value: Some(value),
        }
    }

    /// The value, unless this is another process.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.process == std::process::id())
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.get().is_none() {
            std::mem::forget(self.value.take());
        }
    }
}

/// A value that each process makes for itself when it first needs it.
pub struct PerProcess<T>(Mutex<Option<Owned<Arc<T>>>>);

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> PerProcess<T> {
    /// The lock is taken only under the interpreter's, which a fork holds. So no child finds it taken.
    pub fn get_or_make(&self, _: Python<'_>, make: impl FnOnce() -> T) -> Arc<T> {
        let mut slot = self.0.lock().unwrap();
        if let Some(value) = slot.as_ref().and_then(Owned::get) {
            return value.clone();
        }
        let value = Arc::new(make());
        *slot = Some(Owned::new(value.clone()));
        value
    }

    pub fn clear(&self, _: Python<'_>) {
        self.0.lock().unwrap().take();
    }
}
