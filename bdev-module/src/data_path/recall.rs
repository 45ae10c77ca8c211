//! Taking a client's memory back from a device that is past its deadline.
//!
//! A client reuses its buffer once a request has failed, and a device that wakes up would then overwrite it. So the
//! device's addresses first get private pages in the client's place, and hardware loses its access.
//!
//! Invariants:
//! - A buffer is recalled at most once at a time.
//! - A session starts no I/O while any of its buffers is recalled, since that I/O would reach the private pages.

use std::io;
use std::rc::Rc;

use futures_channel::oneshot;

use super::span::Span;
use crate::shm::{ClientMemory, ParkedPages};

/// One buffer that has been taken back. Dropping this leaves the private pages with the device.
struct Recall {
    memory: ClientMemory,
    clients_pages: ParkedPages,
    /// Cancelled once hardware has lost its access.
    unregistered: oneshot::Receiver<()>,
}

impl Recall {
    fn begin<'a>(memory: &ClientMemory, in_flight: impl Iterator<Item = &'a Span>) -> io::Result<Self> {
        let shm = memory.shm();
        let clients_pages = ParkedPages::second_view_of(shm)?;
        let mut stand_in = ParkedPages::zeroed(shm.bytes())?;
        // A write that is carried out late still stores what the client wrote.
        for span in in_flight.filter(|span| Rc::ptr_eq(&span.memory, memory)) {
            stand_in.copy_from(shm, span.offset, span.bytes);
        }
        stand_in.replace(shm)?;
        Ok(Self {
            memory: memory.clone(),
            clients_pages,
            unregistered: memory.unregister(),
        })
    }

    fn is_complete(&mut self) -> bool {
        matches!(self.unregistered.try_recv(), Err(oneshot::Canceled))
    }
}

/// A session's buffers that have been taken back.
#[derive(Default)]
pub struct Recalls(Vec<Recall>);

impl Recalls {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes back the buffers of these spans, and returns whether the device has lost all access to the client's pages.
    /// Call it again until it has.
    pub fn take_back<'a>(&mut self, in_flight: impl Iterator<Item = &'a Span> + Clone) -> io::Result<bool> {
        for span in in_flight.clone() {
            let is_recalled = self.0.iter().any(|recall| Rc::ptr_eq(&recall.memory, &span.memory));
            if !is_recalled {
                self.0.push(Recall::begin(&span.memory, in_flight.clone())?);
            }
        }
        Ok(self.0.iter_mut().all(Recall::is_complete))
    }

    /// Maps the client's pages again, once the device has let go. A buffer for which that fails is poisoned.
    pub fn put_back(&mut self) {
        for recall in self.0.drain(..) {
            if let Err(error) = recall.clients_pages.replace(recall.memory.shm()) {
                log::error!("a Gusli client's buffer could not be mapped again: {error}");
                recall.memory.poison();
            }
        }
    }
}
