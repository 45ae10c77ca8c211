//! A thread's pool of I/O buffers, and capped shares of it.
//!
//! Invariants:
//! - The root quota has as many places as there are slots. So whoever has a claim finds a free slot.

use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use super::quota::{Claim, Quota, Stranded};
use super::region::Region;
use super::slots::{Slot, Slots};

/// Equal buffers that are cut from one region, or a [share](Self::share) of them. A clone is the same pool or share.
///
/// Waiters are served in order. To stay free of deadlock, a task waits only when every buffer that it holds will be
/// released without that task's help, and uses [`BufferPool::try_acquire_spare`] for more.
#[derive(Clone)]
pub struct BufferPool {
    slots: Rc<Slots>,
    quota: Rc<Quota>,
}

impl BufferPool {
    pub fn new(region: Region, buffer_bytes: usize) -> Self {
        let slots = Slots::new(region, buffer_bytes);
        let quota = Quota::new(None, slots.count());
        Self { slots, quota }
    }

    /// Makes a view of this pool through which at most `buffers_max` buffers (and at least one) are held at a time.
    ///
    /// A share is a cap, and reserves nothing. Its buffers also count against this pool, which may itself be a share.
    /// A buffer counts against its share until the buffer is dropped, whoever has it by then.
    pub fn share(&self, buffers_max: usize) -> Self {
        let places = buffers_max.clamp(1, self.buffers_max());
        Self {
            slots: self.slots.clone(),
            quota: Quota::new(Some(self.quota.clone()), places),
        }
    }

    /// The memory of the whole pool, also if this is a share of it.
    pub fn region(&self) -> &Region {
        self.slots.region()
    }

    #[inline]
    pub fn buffer_bytes(&self) -> usize {
        self.slots.slot_bytes()
    }

    /// How many buffers can be held through this pool or share at a time.
    pub fn buffers_max(&self) -> usize {
        self.quota.places()
    }

    /// How many buffers are held through this pool or share, or are promised to its waiters.
    pub fn held(&self) -> usize {
        self.quota.taken()
    }

    /// How many buffers could be acquired now, without waiting.
    pub fn available(&self) -> usize {
        self.quota.available()
    }

    /// Whether devices have kept, past their deadline, all that this pool or share can hand out.
    pub fn is_stranded(&self) -> bool {
        self.quota.is_stranded()
    }

    /// Whether the buffers that are left should go to tasks that have none. A share is also short when its pool is.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.quota.is_short()
    }

    #[inline]
    pub fn try_acquire(&self) -> Option<Buffer> {
        let claim = self.quota.try_claim()?;
        Some(self.redeem(claim))
    }

    /// Takes a buffer unless the pool is short. This is for work that can wait, such as reading ahead.
    #[inline]
    pub fn try_acquire_spare(&self) -> Option<Buffer> {
        if self.is_short() { None } else { self.try_acquire() }
    }

    /// Waits for a buffer. Fails as soon as none can be expected back.
    pub async fn acquire(&self) -> Result<Buffer, Stranded> {
        if let Some(buffer) = self.try_acquire() {
            return Ok(buffer);
        }
        // Boxed, since the future of every request would otherwise grow by what only a waiter needs.
        let claim = Box::pin(self.quota.claim()).await?;
        Ok(self.redeem(claim))
    }

    #[inline]
    fn redeem(&self, claim: Claim) -> Buffer {
        let slot = self.slots.take().expect("there is a slot for each claim");
        Buffer { slot, claim }
    }
}

/// Sole owner of one buffer of a pool. The buffer holds whatever its last user left in it.
pub struct Buffer {
    /// Declared first, so that the slot is free before the claim is passed on.
    slot: Slot,
    claim: Claim,
}

impl Buffer {
    /// Notes that a device has kept this buffer past its deadline. Once that goes for all buffers of a pool or a
    /// share, nobody waits for one of them.
    pub fn strand(&self) {
        self.claim.strand();
    }

    /// The buffer's address, for DMA. Unlike a pointer taken from the slice, it stays valid when the buffer is moved.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.slot.start()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.slot.bytes()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.slot.as_slice()
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.slot.as_mut_slice()
    }
}

#[cfg(test)]
mod tests {
    use std::pin::Pin;

    use futures_util::FutureExt;

    use super::super::region::PAGE_BYTES;
    use super::*;

    type Waiter<'a> = Pin<Box<dyn Future<Output = Result<Buffer, Stranded>> + 'a>>;

    fn pool_of(buffers: usize) -> BufferPool {
        BufferPool::new(Region::heap(buffers * PAGE_BYTES).unwrap(), PAGE_BYTES)
    }

    fn take_all(pool: &BufferPool) -> Vec<Buffer> {
        std::iter::from_fn(|| pool.try_acquire()).collect()
    }

    fn waiter(pool: &BufferPool) -> Waiter<'_> {
        let mut waiter = Box::pin(pool.acquire());
        assert!((&mut waiter).now_or_never().is_none(), "it did not have to wait");
        waiter
    }

    #[test]
    fn waiters_are_served_in_order_and_one_that_gave_up_loses_no_buffer() {
        let pool = pool_of(1);
        let held = pool.try_acquire().unwrap();
        let mut waiters: Vec<_> = (0..4).map(|_| waiter(&pool)).collect();

        drop(waiters.remove(0));
        drop(held);
        assert!(pool.try_acquire().is_none(), "a newcomer overtook the queue");
        // This one has been handed the buffer, but never collects it.
        drop(waiters.remove(0));
        assert!((&mut waiters[1]).now_or_never().is_none());
        assert!(waiters.into_iter().all(|waiter| waiter.now_or_never().is_some()));
        assert_eq!(pool.available(), 1);
    }

    #[test]
    fn a_share_is_capped_by_itself_and_by_those_above_it() {
        let pool = pool_of(8);
        let outer = pool.share(4);
        let first = outer.share(3);
        let second = outer.share(3);

        let held = [take_all(&first), take_all(&second), take_all(&pool)];
        assert_eq!(held.each_ref().map(Vec::len), [3, 1, 4]);
        assert_eq!([first.held(), outer.held(), pool.held()], [3, 4, 8]);
        drop(held);
        assert_eq!([first.available(), outer.available(), pool.available()], [3, 4, 8]);
    }

    #[test]
    fn a_share_keeps_its_last_quarter_for_tasks_that_have_no_buffer() {
        let pool = pool_of(32);
        let share = pool.share(8);
        let spares: Vec<_> = std::iter::from_fn(|| share.try_acquire_spare()).collect();
        assert_eq!(spares.len(), 6);
        assert!(!pool.is_short());

        drop(spares);
        let _others: Vec<_> = std::iter::from_fn(|| pool.try_acquire_spare()).collect();
        assert!(share.is_short());
    }

    #[test]
    fn the_many_waiters_of_a_share_do_not_queue_ahead_of_others() {
        let pool = pool_of(2);
        let share = pool.share(1);
        let mut held = take_all(&pool);
        let mut crowd: Vec<_> = (0..100).map(|_| waiter(&share)).collect();
        let other = waiter(&pool);

        held.clear();
        assert!(other.now_or_never().is_some());
        assert!(crowd.iter_mut().all(|waiter| waiter.now_or_never().is_some()));
        assert_eq!([share.held(), pool.held()], [0, 0]);
    }

    #[test]
    fn a_waiter_that_gives_up_half_way_returns_its_place_in_the_share() {
        let pool = pool_of(1);
        let share = pool.share(1);
        let held = pool.try_acquire().unwrap();
        drop(waiter(&share));
        drop(held);
        assert_eq!(share.available(), 1);
    }

    #[test]
    fn a_stranded_share_fails_its_own_waiters_and_no_others() {
        let pool = pool_of(4);
        let writers = pool.share(2);
        let one_writer = writers.share(1);
        let stuck = take_all(&writers);
        let mut waiters = [waiter(&writers), waiter(&one_writer), waiter(&one_writer)];

        stuck[0].strand();
        stuck[0].strand();
        assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        stuck[1].strand();
        for waiter in waiters {
            assert_eq!(waiter.now_or_never().unwrap().err(), Some(Stranded));
        }
        assert!(one_writer.is_stranded());
        assert!(!pool.is_stranded());
        assert_eq!(take_all(&pool).len(), 2);

        drop(stuck);
        assert!(one_writer.acquire().now_or_never().unwrap().is_ok());
    }
}
