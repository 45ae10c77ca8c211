//! The operations that one channel has lent to SPDK or to a helper, and the watch over their deadline.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kantele_runtime::Operation;

use crate::vitals::{self, Stall, Vitals};

/// What the callback is given. They are reused, so that a submission allocates nothing.
struct Slot<C> {
    operation: Cell<*mut c_void>,
    /// Keeps the channel open.
    channel: Cell<Option<Rc<C>>>,
    /// Set while the operation is lent, and on time.
    give_up: Cell<Option<unsafe fn(*mut c_void)>>,
    lent_at: Cell<Duration>,
}

pub struct Loans<C> {
    /// Every slot that has been made. They are freed with the channel, which each loan keeps alive.
    slots: RefCell<Vec<Rc<Slot<C>>>>,
    spare: RefCell<Vec<NonNull<Slot<C>>>>,
    /// Moves only in `check`.
    clock: Cell<Duration>,
    /// Held from when the loans are given up until the last of them is back.
    stall: Cell<Option<Stall>>,
}

/// A loan that has ended.
pub struct Returned<C, O> {
    pub channel: Rc<C>,
    pub operation: Box<O>,
    /// Such an operation must not be lent again, or it could be given up twice.
    pub was_given_up: bool,
}

impl<C> Default for Loans<C> {
    fn default() -> Self {
        let (slots, spare, clock, stall) = Default::default();
        Self {
            slots,
            spare,
            clock,
            stall,
        }
    }
}

/// # Safety
/// `operation` is a box of `O` that has not been taken back.
unsafe fn give_up<O: Operation>(operation: *mut c_void) {
    // SAFETY: as the caller promises. A device uses the memory that the operation names, and not the operation.
    unsafe { &*operation.cast::<O>() }.give_up();
}

impl<C: AsRef<Self>> Loans<C> {
    /// Returns the ticket for [`Loans::take_back`].
    #[inline]
    pub fn lend<O: Operation>(channel: &Rc<C>, operation: Box<O>) -> *mut c_void {
        let this: &Self = C::as_ref(channel);
        let ticket = this.spare.borrow_mut().pop().unwrap_or_else(|| this.new_slot());
        // SAFETY: `slots` keeps it.
        let slot = unsafe { ticket.as_ref() };
        slot.operation.set(Box::into_raw(operation).cast());
        slot.channel.set(Some(channel.clone()));
        slot.give_up.set(Some(give_up::<O>));
        slot.lent_at.set(this.clock.get());
        ticket.as_ptr().cast()
    }

    #[cold]
    fn new_slot(&self) -> NonNull<Slot<C>> {
        let (operation, channel, give_up, lent_at) = Default::default();
        let slot = Rc::new(Slot {
            operation,
            channel,
            give_up,
            lent_at,
        });
        self.slots.borrow_mut().push(slot.clone());
        NonNull::from(&*slot)
    }

    /// # Safety
    /// The ticket is from `lend` for an `O`, on this thread, and this is the one time that it is used.
    #[inline]
    pub unsafe fn take_back<O>(ticket: *mut c_void) -> Returned<C, O> {
        // SAFETY: the slot holds the channel that keeps it.
        let slot = unsafe { &*ticket.cast::<Slot<C>>() };
        let channel = slot.channel.take().expect("a slot that is lent has its channel");
        let this: &Self = C::as_ref(&channel);
        this.spare.borrow_mut().push(slot.into());
        let was_given_up = slot.give_up.take().is_none();
        if was_given_up && this.is_empty() {
            this.stall.take();
        }
        // SAFETY: it was a box of this type.
        let operation = unsafe { Box::from_raw(slot.operation.get().cast()) };
        Returned {
            channel,
            operation,
            was_given_up,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.spare.borrow().len() == self.slots.borrow().len()
    }

    /// Gives up every loan if one is overdue, here or on another of the bdev's channels.
    pub fn check(&self, elapsed: Duration, vitals: &Arc<Vitals>) {
        self.clock.update(|clock| clock + elapsed);
        let slots = self.slots.borrow();
        let on_time = slots.iter().filter(|slot| slot.give_up.get().is_some());
        let Some(oldest) = on_time.map(|slot| slot.lent_at.get()).min() else {
            return;
        };
        if vitals::is_overdue(self.clock.get() - oldest) || vitals.is_stalled() {
            self.stall.set(Some(vitals.stall()));
            for slot in slots.iter() {
                if let Some(give_up) = slot.give_up.take() {
                    // SAFETY: the function was set with the operation, which is still lent.
                    unsafe { give_up(slot.operation.get()) };
                }
            }
        }
    }
}
