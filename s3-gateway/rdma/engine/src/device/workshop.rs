//! The threads on which a device's queue pairs are made and destroyed.
//!
//! Each of those is several commands to the NIC's firmware, and takes milliseconds. No reactor waits for one.
//!
//! Invariants:
//! - The destroyer takes its work in order, which is what [`Workshop::settled`] rests on.
//! - A [`Kept`] value holds no other `Kept`, whose destruction would be queued too late for that.

use std::ops::{Deref, DerefMut};

use kantele_runtime::Helper;

use kantele_verbs::Error;

/// Three threads, so that no kind of work waits behind a slower kind.
#[derive(Clone)]
pub struct Workshop {
    /// For making queue pairs, and for asking about the port.
    pub maker: Helper,
    /// For calls in which the kernel resolves a neighbour. An absent one takes a second.
    pub resolver: Helper,
    destroyer: Helper,
}

impl Workshop {
    pub fn new() -> Result<Self, Error> {
        let start = |name| Helper::new(name).map_err(Error::of_call("pthread_create"));
        Ok(Self {
            maker: start("rdma-make")?,
            resolver: start("rdma-resolve")?,
            destroyer: start("rdma-destroy")?,
        })
    }

    /// Wraps a value, so that the destroyer is the one to drop it.
    pub fn keep<T: Send>(&self, value: T) -> Kept<T> {
        Kept {
            value: Some(value),
            destroyer: self.destroyer.clone(),
        }
    }

    /// Resolves when every [`Kept`] that had been dropped before this call has been destroyed.
    pub fn settled(&self) -> impl Future<Output = ()> + use<> {
        self.destroyer.run(|| ())
    }
}

/// A value that is destroyed in its workshop, on whichever thread it is dropped.
pub struct Kept<T: Send + 'static> {
    /// `None` only while the value is being handed to the destroyer.
    value: Option<T>,
    destroyer: Helper,
}

impl<T: Send> Deref for Kept<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it has not been dropped")
    }
}

impl<T: Send> DerefMut for Kept<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("it has not been dropped")
    }
}

impl<T: Send> Drop for Kept<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        self.destroyer.detach(|| drop(value));
    }
}
