//! Taking memory from the budget, on any thread, and giving it back.
//!
//! Invariants:
//! - The ledger counts exactly the bytes of the [`Charge`]s that exist.
//! - After every change of the ledger, the waiter that can be served has been woken.
//! - Nobody waits for a reservation while holding one, so waiters cannot block each other.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use kantele_runtime::timeout;

use super::ledger::{Client, Ledger, Purpose, Ticket};

/// How long a request waits for a reservation.
const WAIT_MAX: Duration = Duration::from_secs(30);
/// How long a client may take to send or to read a document that has a reservation, when other requests wait for one.
const HOLD_TIME_MAX: Duration = Duration::from_secs(5);

const _: () = assert!(
    HOLD_TIME_MAX.as_secs() < WAIT_MAX.as_secs(),
    "a waiter outlasts a stalled holder"
);

/// The budget has no room for a charge.
#[derive(Debug, PartialEq, Eq)]
pub struct OverBudget;

#[derive(Default)]
pub struct Budget {
    ledger: Mutex<Ledger>,
    /// A copy of [`Ledger::is_tight`], which downloads ask for each chunk.
    is_tight: AtomicBool,
}

impl Budget {
    pub fn set_limit(&self, bytes: usize) {
        self.change(|ledger| ledger.limit = bytes);
    }

    /// Whether connections should keep within their own charge, to leave the rest for more of them.
    pub fn is_tight(&self) -> bool {
        self.is_tight.load(Ordering::Relaxed)
    }

    /// Whether a reservation has to be given up, because others wait and its client has been slow since `since`.
    pub fn is_overdue(&self, since: Instant) -> bool {
        since.elapsed() >= HOLD_TIME_MAX && self.ledger.lock().unwrap().has_waiters()
    }

    /// Charges for a new connection.
    pub fn admit(self: &Arc<Self>, bytes: usize) -> Result<Charge, OverBudget> {
        self.charge(Purpose::Connection, bytes)
    }

    /// Charges for bytes that a client has not read yet.
    pub fn charge_backlog(self: &Arc<Self>, bytes: usize) -> Result<Charge, OverBudget> {
        self.charge(Purpose::Backlog, bytes)
    }

    /// Charges for memory that the caller can do without.
    pub fn charge_spare(self: &Arc<Self>, bytes: usize) -> Result<Charge, OverBudget> {
        self.charge(Purpose::Spare, bytes)
    }

    /// Charges for memory that a request is about to need, and waits its turn if there is none.
    ///
    /// While the holder of a reservation waits for its client, it must watch [`Budget::is_overdue`].
    pub async fn reserve(self: &Arc<Self>, client: Client, bytes: usize) -> Result<Charge, OverBudget> {
        let place = self.join_queue(client, bytes)?;
        let turn = poll_fn(|context| place.poll_turn(context));
        timeout(WAIT_MAX, turn).await.map_err(|_| OverBudget)
    }

    fn join_queue(self: &Arc<Self>, client: Client, bytes: usize) -> Result<Place<'_>, OverBudget> {
        let mut ledger = self.ledger.lock().unwrap();
        if bytes > ledger.limit {
            return Err(OverBudget);
        }
        Ok(Place {
            budget: self,
            client,
            bytes,
            ticket: ledger.new_ticket(),
        })
    }

    fn charge(self: &Arc<Self>, purpose: Purpose, bytes: usize) -> Result<Charge, OverBudget> {
        self.take(&purpose, 0, bytes)?;
        Ok(Charge {
            budget: self.clone(),
            purpose,
            bytes,
        })
    }

    fn take(&self, purpose: &Purpose, held: usize, more: usize) -> Result<(), OverBudget> {
        self.change(|ledger| {
            if !ledger.has_room(purpose, held, more) {
                return Err(OverBudget);
            }
            ledger.add(purpose, more);
            Ok(())
        })
    }

    /// Changes the ledger, and wakes the waiter that can then be served.
    fn change<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger.lock().unwrap();
        let result = change(&mut ledger);
        self.is_tight.store(ledger.is_tight(), Ordering::Relaxed);
        let next = ledger.next_to_serve().map(|(_, waker)| waker.clone());
        drop(ledger);
        if let Some(waker) = next {
            waker.wake();
        }
        result
    }
}

/// A request's place in the queue for reservations. Dropping it leaves the queue.
struct Place<'a> {
    budget: &'a Arc<Budget>,
    client: Client,
    bytes: usize,
    ticket: Ticket,
}

impl Place<'_> {
    fn poll_turn(&self, context: &Context<'_>) -> Poll<Charge> {
        self.budget.change(|ledger| {
            ledger.enqueue(&self.client, self.ticket, self.bytes, context.waker().clone());
            let next = ledger.next_to_serve().map(|(ticket, _)| ticket);
            if next != Some(self.ticket) {
                return Poll::Pending;
            }
            let purpose = Purpose::Reservation(self.client.clone());
            ledger.add(&purpose, self.bytes);
            ledger.dequeue(&self.client, self.ticket);
            Poll::Ready(Charge {
                budget: self.budget.clone(),
                purpose,
                bytes: self.bytes,
            })
        })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.budget.change(|ledger| ledger.dequeue(&self.client, self.ticket));
    }
}

/// Memory that counts against the budget until this is dropped.
pub struct Charge {
    budget: Arc<Budget>,
    purpose: Purpose,
    bytes: usize,
}

impl Charge {
    /// Raises the charge to at least `bytes`. It does not wait, since two holders could wait for each other.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), OverBudget> {
        if bytes > self.bytes {
            self.budget.take(&self.purpose, self.bytes, bytes - self.bytes)?;
            self.bytes = bytes;
        }
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.change(|ledger| ledger.subtract(&self.purpose, self.bytes));
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn budget(limit: usize) -> Arc<Budget> {
        let budget = Arc::<Budget>::default();
        budget.set_limit(limit);
        budget
    }

    fn ask<'a>(budget: &'a Arc<Budget>, user: &str, bytes: usize) -> Place<'a> {
        let client = Client {
            user: user.into(),
            address: [127, 0, 0, 1].into(),
        };
        budget.join_queue(client, bytes).unwrap()
    }

    fn granted(place: &Place<'_>) -> Option<Charge> {
        match place.poll_turn(&Context::from_waker(Waker::noop())) {
            Poll::Ready(charge) => Some(charge),
            Poll::Pending => None,
        }
    }

    #[test]
    fn a_client_beyond_its_share_waits_and_others_do_not() {
        let budget = budget(800);
        let first = granted(&ask(&budget, "greedy", 100)).unwrap();
        let second = ask(&budget, "greedy", 100);
        assert!(granted(&second).is_none());
        assert!(granted(&ask(&budget, "modest", 100)).is_some());
        drop(first);
        assert!(granted(&second).is_some());
    }

    #[test]
    fn a_large_reservation_is_not_overtaken_and_is_granted_when_it_is_alone() {
        let budget = budget(800);
        let held = granted(&ask(&budget, "one", 50)).unwrap();
        let large = ask(&budget, "two", 500);
        let small = ask(&budget, "three", 10);
        assert!(granted(&large).is_none());
        assert!(granted(&small).is_none());
        drop(held);
        assert!(granted(&small).is_none());
        assert!(granted(&large).is_some());
        assert!(granted(&small).is_some());
    }

    #[test]
    fn a_holder_is_overdue_only_while_another_waits() {
        let budget = budget(800);
        let long_ago = Instant::now() - HOLD_TIME_MAX;
        let _held = granted(&ask(&budget, "one", 200)).unwrap();
        assert!(!budget.is_overdue(long_ago));
        let waiting = ask(&budget, "two", 200);
        assert!(granted(&waiting).is_none());
        assert!(budget.is_overdue(long_ago));
        drop(waiting);
        assert!(!budget.is_overdue(long_ago));
    }

    #[test]
    fn spare_memory_leaves_room_for_connections_and_reservations() {
        let budget = budget(1600);
        let _spare = budget.charge_spare(100).unwrap();
        assert!(budget.charge_spare(1).is_err());
        let _connections = budget.admit(1200).unwrap();
        assert!(budget.admit(1).is_err());
        let mut reservation = granted(&ask(&budget, "one", 200)).unwrap();
        assert_eq!(reservation.grow_to(300), Ok(()));
        assert_eq!(reservation.grow_to(301), Err(OverBudget));
    }
}
