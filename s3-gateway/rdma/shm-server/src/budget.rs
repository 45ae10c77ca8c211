//! A limit in bytes that all threads draw from.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct Budget {
    bytes_max: usize,
    /// Never more than `bytes_max`.
    used_bytes: AtomicUsize,
}

impl Budget {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            bytes_max,
            used_bytes: AtomicUsize::new(0),
        }
    }

    pub fn bytes_max(&self) -> usize {
        self.bytes_max
    }

    /// Takes all of the bytes or none, and returns whether it took them.
    pub fn try_take(&self, bytes: usize) -> bool {
        let add = |used: usize| (bytes <= self.bytes_max - used).then(|| used + bytes);
        self.used_bytes.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    pub fn give_back(&self, bytes: usize) {
        let used_before = self.used_bytes.fetch_sub(bytes, Relaxed);
        assert!(bytes <= used_before);
    }
}
