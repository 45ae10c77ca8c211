//! The operations that one thread has lent to SPDK or to a helper, and the check of their deadline.
//!
//! Invariants:
//! - A loan keeps its operation and its lender alive until it is taken back.
//! - A loan is given up at most once, and together with every other loan to its bdev.
//! - A bdev stays stalled until the last loan that was given up is back.
//! - Lending and taking back read no clock, and allocate only when more is lent than ever before.
#![expect(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::ffi::c_void;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kantele_runtime::Operation;
use slab::Slab;

use crate::vitals::{self, Stall, Vitals};

/// Whoever lends operations: a channel to one bdev.
pub trait Lender {
    fn vitals(&self) -> &Arc<Vitals>;
}

/// Names a loan. It travels through SPDK as the argument of the callback.
#[derive(Clone, Copy)]
pub struct Ticket(usize);

impl Ticket {
    #[inline(always)]
    pub fn into_argument(self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.0)
    }

    #[inline(always)]
    pub fn from_argument(argument: *mut c_void) -> Self {
        Self(argument.addr())
    }
}

struct Loan<L> {
    /// A box. Only giving up is a dynamic call, since whoever takes a loan back knows the operation's type.
    operation: *mut dyn Operation,
    lender: Rc<L>,
    /// By the clock of [`Loans`].
    lent_at: Duration,
    /// Set when the loan is given up.
    stall: Option<Rc<Stall>>,
}

/// A loan that has ended.
pub struct Returned<L, O> {
    pub lender: Rc<L>,
    pub operation: Box<O>,
    /// Such an operation must not be lent again, or it could be given up twice.
    pub was_given_up: bool,
}

pub struct Loans<L> {
    table: RefCell<Slab<Loan<L>>>,
    /// Moves only in `check`.
    clock: Cell<Duration>,
}

impl<L: Lender> Loans<L> {
    pub const fn new() -> Self {
        Self {
            table: RefCell::new(Slab::new()),
            clock: Cell::new(Duration::ZERO),
        }
    }

    #[inline(always)]
    pub fn lend<O: Operation>(&self, lender: Rc<L>, operation: Box<O>) -> Ticket {
        let loan = Loan {
            operation: Box::into_raw(operation),
            lender,
            lent_at: self.clock.get(),
            stall: None,
        };
        Ticket(self.table.borrow_mut().insert(loan))
    }

    /// Ends a loan.
    ///
    /// # Safety
    /// The ticket is from this table's `lend` for an `O`, and this is the one time that it is used.
    #[inline(always)]
    pub unsafe fn take_back<O>(&self, ticket: Ticket) -> Returned<L, O> {
        let loan = self.table.borrow_mut().remove(ticket.0);
        Returned {
            lender: loan.lender,
            // SAFETY: it was a box of this type.
            operation: unsafe { Box::from_raw(loan.operation.cast()) },
            was_given_up: loan.stall.is_some(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.table.borrow().is_empty()
    }

    /// Moves the clock on. Then it gives up every loan to a bdev that has an overdue one, here or on another thread.
    pub fn check(&self, elapsed: Duration) {
        self.clock.update(|clock| clock + elapsed);
        for operation in self.mark_given_up() {
            // SAFETY: the operation is still lent, since giving up completes nothing. A device uses the memory that the
            // operation names, and not the operation.
            unsafe { &*operation }.give_up();
        }
    }

    /// Stalls the bdevs that have an overdue loan, and returns the operations that must be told.
    fn mark_given_up(&self) -> Vec<*mut dyn Operation> {
        let mut table = self.table.borrow_mut();
        if table.is_empty() {
            // This keeps the memory, and spares later checks the walk over the entries of a past peak.
            table.clear();
            return Vec::new();
        }

        // Another thread can stall a bdev at any moment. So the verdict on each bdev is fixed before any loan is marked:
        // a loan that was passed over would go on using client memory that has been swapped for the others.
        let mut sick_bdevs = HashSet::new();
        for (_, loan) in table.iter() {
            let vitals = loan.lender.vitals();
            let age = self.clock.get() - loan.lent_at;
            if loan.stall.is_none() && (vitals::is_overdue(age) || vitals.is_stalled()) {
                sick_bdevs.insert(Arc::as_ptr(vitals));
            }
        }

        // Each lender counts as one missed deadline, however many loans it has.
        let mut stalls = HashMap::new();
        let mut operations = Vec::new();
        for (_, loan) in table.iter_mut() {
            let vitals = loan.lender.vitals();
            if loan.stall.is_none() && sick_bdevs.contains(&Arc::as_ptr(vitals)) {
                let stall = stalls.entry(Rc::as_ptr(&loan.lender));
                loan.stall = Some(stall.or_insert_with(|| Rc::new(vitals.stall())).clone());
                operations.push(loan.operation);
            }
        }
        operations
    }
}

#[cfg(test)]
mod tests {
    use kantele_runtime::{Command, IoError};

    use super::*;

    const DEADLINE: Duration = Duration::from_secs(10);

    struct TestChannel {
        vitals: Arc<Vitals>,
    }

    impl Lender for TestChannel {
        fn vitals(&self) -> &Arc<Vitals> {
            &self.vitals
        }
    }

    fn channel_to(bdev: &str) -> Rc<TestChannel> {
        let vitals = Vitals::of(bdev);
        Rc::new(TestChannel { vitals })
    }

    #[derive(Default)]
    struct Flush {
        times_given_up: Cell<u32>,
    }

    // SAFETY: a flush names no memory.
    unsafe impl Operation for Flush {
        fn command(&self) -> Command {
            Command::Flush
        }

        fn complete(self: Box<Self>, _: Result<(), IoError>) {}

        fn give_up(&self) {
            self.times_given_up.update(|times| times + 1);
        }
    }

    fn lend(loans: &Loans<TestChannel>, lender: &Rc<TestChannel>) -> Ticket {
        loans.lend(lender.clone(), Box::new(Flush::default()))
    }

    /// Takes a loan back, and returns how often its operation was given up.
    fn take_back(loans: &Loans<TestChannel>, ticket: Ticket) -> u32 {
        // SAFETY: each test uses each of its tickets once.
        let returned = unsafe { loans.take_back::<Flush>(ticket) };
        let times = returned.operation.times_given_up.get();
        assert_eq!(returned.was_given_up, times > 0);
        times
    }

    #[test]
    fn an_overdue_loan_stalls_its_own_bdev_until_every_loan_to_it_is_back() {
        vitals::set_deadline(DEADLINE);
        let loans = Loans::new();
        let sick = channel_to("sick");
        let healthy = channel_to("healthy");
        let old = lend(&loans, &sick);
        loans.check(DEADLINE / 2);
        assert!(!sick.vitals.is_stalled());

        let young = lend(&loans, &sick);
        let unrelated = lend(&loans, &healthy);
        loans.check(DEADLINE / 2);
        assert!(!healthy.vitals.is_stalled());
        assert_eq!(take_back(&loans, unrelated), 0);

        loans.check(DEADLINE);
        assert_eq!(take_back(&loans, old), 1);
        assert!(sick.vitals.is_stalled());
        assert_eq!(take_back(&loans, young), 1);
        assert!(!sick.vitals.is_stalled());
        assert_eq!(sick.vitals.errors(), 1);
    }

    #[test]
    fn a_stall_on_another_thread_gives_up_young_loans() {
        vitals::set_deadline(DEADLINE);
        let loans = Loans::new();
        let bdev = channel_to("stalled elsewhere");
        let young = lend(&loans, &bdev);
        let elsewhere = bdev.vitals.stall();
        loans.check(Duration::ZERO);
        drop(elsewhere);
        assert!(bdev.vitals.is_stalled());
        assert_eq!(take_back(&loans, young), 1);
        assert!(!bdev.vitals.is_stalled());
    }

    /// A channel whose bdev another thread stalls just before its vitals are looked at for the second time.
    struct RacedChannel {
        vitals: Arc<Vitals>,
        looks: Cell<u32>,
        stall_elsewhere: RefCell<Option<Stall>>,
    }

    impl Lender for RacedChannel {
        fn vitals(&self) -> &Arc<Vitals> {
            self.looks.update(|looks| looks + 1);
            if self.looks.get() == 2 {
                self.stall_elsewhere.replace(Some(self.vitals.stall()));
            }
            &self.vitals
        }
    }

    #[test]
    fn a_stall_that_begins_during_a_check_gives_up_all_loans_together() {
        vitals::set_deadline(DEADLINE);
        let loans = Loans::new();
        let channel = Rc::new(RacedChannel {
            vitals: Vitals::of("stalled during a check"),
            looks: Cell::new(0),
            stall_elsewhere: RefCell::new(None),
        });
        let tickets = [(); 2].map(|()| loans.lend(channel.clone(), Box::new(Flush::default())));
        loans.check(Duration::ZERO);
        for ticket in tickets {
            // SAFETY: each ticket is used once.
            assert!(unsafe { loans.take_back::<Flush>(ticket) }.was_given_up);
        }
    }

    #[test]
    fn steady_io_reuses_its_entries() {
        let loans = Loans::new();
        let bdev = channel_to("steady");
        for _ in 0..1000 {
            for ticket in [lend(&loans, &bdev), lend(&loans, &bdev)] {
                assert!(ticket.0 < 2);
                take_back(&loans, ticket);
            }
        }
    }
}
