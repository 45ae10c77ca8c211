//! Counts the buffers that a pool, and each share of it, may still hand out, and queues those who wait for one.
//!
//! Quotas form a tree, whose root is the whole pool. To hold a buffer is to hold one *place* in a quota and one in each
//! quota above it. A waiter collects its places from the bottom up. So a share never has more waiters in its parent's
//! queue than it has places, however many tasks wait in it.
//!
//! Invariants:
//! - `stranded + free <= places`.
//! - While a quota has a free place, nobody waits in it. So a newcomer cannot overtake a waiter.
//! - Nobody waits in a quota whose places are all stranded.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use futures_channel::oneshot;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("every I/O buffer is held by a bdev that does not answer; /health and the log name it")]
pub struct Stranded;

pub struct Quota {
    parent: Option<Rc<Quota>>,
    places: usize,
    free: Cell<usize>,
    /// The places whose buffers a device has kept past its deadline.
    stranded: Cell<usize>,
    /// Oldest first. Some may have given up.
    waiters: RefCell<VecDeque<oneshot::Sender<Place>>>,
}

impl Quota {
    pub fn new(parent: Option<Rc<Self>>, places: usize) -> Rc<Self> {
        assert!(places > 0);
        Rc::new(Self {
            parent,
            places,
            free: Cell::new(places),
            stranded: Cell::new(0),
            waiters: RefCell::default(),
        })
    }

    /// This quota, then each quota above it.
    #[inline]
    fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |quota| quota.parent.as_deref())
    }

    pub fn places(&self) -> usize {
        self.places
    }

    /// How many of this quota's own places are taken.
    pub fn taken(&self) -> usize {
        self.places - self.free.get()
    }

    /// How many claims would succeed now.
    pub fn available(&self) -> usize {
        self.lineage().map(|quota| quota.free.get()).min().unwrap_or(0)
    }

    /// Whether this quota, or one above it, is down to its last quarter.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.lineage().any(|quota| quota.free.get() <= quota.places / 4)
    }

    /// Whether this quota, or one above it, can expect no place back.
    pub fn is_stranded(&self) -> bool {
        self.lineage().any(Self::has_only_stranded_places)
    }

    fn has_only_stranded_places(&self) -> bool {
        self.stranded.get() == self.places
    }

    #[inline]
    pub fn try_claim(self: &Rc<Self>) -> Option<Claim> {
        if self.lineage().any(|quota| quota.free.get() == 0) {
            return None;
        }
        for quota in self.lineage() {
            quota.free.update(|free| free - 1);
        }
        Some(Claim::new(self))
    }

    /// Waits for a place in each quota of the lineage. If the future is dropped, the places so far are given back.
    pub async fn claim(self: &Rc<Self>) -> Result<Claim, Stranded> {
        let mut places = Vec::new();
        let mut next = Some(self);
        while let Some(quota) = next {
            places.push(quota.wait_for_place().await?);
            next = quota.parent.as_ref();
        }
        for place in places {
            place.keep();
        }
        Ok(Claim::new(self))
    }

    async fn wait_for_place(self: &Rc<Self>) -> Result<Place, Stranded> {
        if self.free.get() > 0 {
            self.free.update(|free| free - 1);
            return Ok(Place(Some(self.clone())));
        }
        if self.is_stranded() {
            return Err(Stranded);
        }
        self.enqueue().await.map_err(|oneshot::Canceled| Stranded)
    }

    fn enqueue(&self) -> oneshot::Receiver<Place> {
        let mut waiters = self.waiters.borrow_mut();
        // While no place comes back, waiters that give up must not make the queue grow.
        if waiters.len() == waiters.capacity() {
            waiters.retain(|waiter| !waiter.is_canceled());
        }
        let (sender, receiver) = oneshot::channel();
        waiters.push_back(sender);
        receiver
    }

    /// Gives one of this quota's own places to its oldest waiter, or frees the place.
    #[inline]
    fn release_place(self: &Rc<Self>) {
        debug_assert!(self.stranded.get() + self.free.get() < self.places);
        match self.next_waiter() {
            Some(waiter) => {
                let sent = waiter.send(Place(Some(self.clone())));
                debug_assert!(sent.is_ok(), "the waiter is of this thread, and has not given up");
            }
            None => self.free.update(|free| free + 1),
        }
    }

    #[inline]
    fn next_waiter(&self) -> Option<oneshot::Sender<Place>> {
        let mut waiters = self.waiters.borrow_mut();
        while let Some(waiter) = waiters.pop_front() {
            if !waiter.is_canceled() {
                return Some(waiter);
            }
        }
        None
    }
}

/// One place in one quota, on its way into a [`Claim`]. It holds `None` once the claim has it.
struct Place(Option<Rc<Quota>>);

impl Place {
    /// Leaves the place taken, for a claim to give back.
    fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(quota) = &self.0 {
            quota.release_place();
        }
    }
}

/// The right to one buffer: a place in a quota, and in each quota above it.
pub struct Claim {
    quota: Rc<Quota>,
    is_stranded: Cell<bool>,
}

impl Claim {
    #[inline]
    fn new(quota: &Rc<Quota>) -> Self {
        Self {
            quota: quota.clone(),
            is_stranded: Cell::new(false),
        }
    }

    /// Notes that the claim's places will not come back soon, and fails the waiters that have no others to hope for.
    ///
    /// Waiters further down fail in turn: each gets the place of one that has failed, and then finds this quota stranded.
    pub fn strand(&self) {
        if self.is_stranded.replace(true) {
            return;
        }
        for quota in self.quota.lineage() {
            quota.stranded.update(|stranded| stranded + 1);
            if quota.has_only_stranded_places() {
                let waiters = quota.waiters.take();
                drop(waiters);
            }
        }
    }
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        let mut next = Some(&self.quota);
        while let Some(quota) = next {
            if self.is_stranded.get() {
                quota.stranded.update(|stranded| stranded - 1);
            }
            quota.release_place();
            next = quota.parent.as_ref();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn waiters_that_gave_up_do_not_pile_up() {
        let quota = Quota::new(None, 1);
        let _held = quota.try_claim().unwrap();
        for _ in 0..1000 {
            assert!(quota.claim().now_or_never().is_none());
        }
        assert!(quota.waiters.borrow().len() < 16);
    }
}
