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
use crate::protocol::error::S3Error;

/// How long a request waits for a reservation.
const WAIT_MAX: Duration = Duration::from_secs(30);
/// How long a client may take to send a body or to read an answer, when its memory is wanted back.
const HOLD_TIME_MAX: Duration = Duration::from_secs(5);

const _: () = assert!(
    HOLD_TIME_MAX.as_secs() < WAIT_MAX.as_secs(),
    "a waiter outlasts a stalled holder"
);

/// The budget has no room for a charge.
#[derive(Debug, PartialEq, Eq)]
pub struct OverBudget;

impl From<OverBudget> for S3Error {
    fn from(_: OverBudget) -> Self {
        Self::over_budget()
    }
}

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

    /// Charges for the first bytes of a body of unknown length. The caller must watch [`Charge::hold`].
    pub fn charge_stream(self: &Arc<Self>, client: Client, bytes: usize) -> Result<Charge, OverBudget> {
        self.charge(Purpose::Stream(client), bytes)
    }

    /// Charges for memory that a request is about to need, and waits its turn if there is none.
    ///
    /// While the holder of a reservation waits for its client, it must watch [`Charge::hold`].
    pub async fn reserve(self: &Arc<Self>, client: Client, bytes: usize) -> Result<Charge, OverBudget> {
        self.join_queue(client, bytes)?.wait(WAIT_MAX).await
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
    async fn wait(self, time_max: Duration) -> Result<Charge, OverBudget> {
        let turn = poll_fn(|context| self.poll_turn(context));
        timeout(time_max, turn).await.map_err(|_| OverBudget)
    }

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
    /// Starts the time that the client has, while this charge is kept for its sake.
    pub fn hold(&self) -> Hold {
        Hold {
            budget: self.budget.clone(),
            purpose: self.purpose.clone(),
            since: Instant::now(),
        }
    }

    /// Raises a stream's charge to at least `bytes`. It does not wait, since two holders could wait for each other.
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

/// The time for which a charge has been kept while its client sends or reads.
pub struct Hold {
    budget: Arc<Budget>,
    purpose: Purpose,
    since: Instant,
}

impl Hold {
    /// Whether the charge has to be given up, because its client has been slow and its memory is wanted back.
    pub fn is_overdue(&self) -> bool {
        self.since.elapsed() >= HOLD_TIME_MAX && self.budget.ledger.lock().unwrap().is_wanted_back(&self.purpose)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use kantele_runtime::Executor;

    use super::*;

    fn budget(limit: usize) -> Arc<Budget> {
        let budget = Arc::<Budget>::default();
        budget.set_limit(limit);
        budget
    }

    fn client(user: &str) -> Client {
        Client {
            user: user.into(),
            address: [127, 0, 0, 1].into(),
        }
    }

    fn ask<'a>(budget: &'a Arc<Budget>, user: &str, bytes: usize) -> Place<'a> {
        budget.join_queue(client(user), bytes).unwrap()
    }

    fn stream(budget: &Arc<Budget>, user: &str, bytes: usize) -> Result<Charge, OverBudget> {
        let mut charge = budget.charge_stream(client(user), 1)?;
        charge.grow_to(bytes)?;
        Ok(charge)
    }

    fn is_overdue_when_slow(charge: &Charge) -> bool {
        let mut hold = charge.hold();
        hold.since -= HOLD_TIME_MAX;
        hold.is_overdue()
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
        let held = granted(&ask(&budget, "one", 200)).unwrap();
        assert!(!is_overdue_when_slow(&held));
        let waiting = ask(&budget, "two", 200);
        assert!(granted(&waiting).is_none());
        assert!(is_overdue_when_slow(&held));
        assert!(!held.hold().is_overdue());
        drop(waiting);
        assert!(!is_overdue_when_slow(&held));
    }

    #[test]
    fn a_client_that_waits_for_its_own_share_hurries_only_its_own_reservations() {
        let budget = budget(800);
        let own = granted(&ask(&budget, "greedy", 100)).unwrap();
        let own_stream = stream(&budget, "greedy", 200).unwrap();
        let other = granted(&ask(&budget, "modest", 10)).unwrap();
        let other_stream = stream(&budget, "modest", 10).unwrap();
        let waiting = ask(&budget, "greedy", 10);
        assert!(granted(&waiting).is_none());
        assert!(is_overdue_when_slow(&own));
        assert!(!is_overdue_when_slow(&own_stream));
        assert!(!is_overdue_when_slow(&other));
        assert!(!is_overdue_when_slow(&other_stream));
    }

    #[test]
    fn a_wait_ends_at_its_time_limit_and_leaves_the_queue() {
        let budget = budget(800);
        let held = granted(&ask(&budget, "one", 200)).unwrap();
        let waiting = async move { ask(&budget, "two", 200).wait(Duration::from_millis(1)).await };
        assert!(Executor::new().unwrap().block_on(waiting).is_err());
        assert!(!is_overdue_when_slow(&held));
    }

    #[test]
    fn one_client_has_64_slow_streams_of_the_largest_size_and_a_document_at_the_default_budget() {
        let budget = budget(2048 << 20);
        let streams: Vec<_> = (0..64).map(|_| stream(&budget, "one", 16 << 20).unwrap()).collect();
        let _document = granted(&ask(&budget, "one", 12 << 20)).unwrap();
        assert!(!streams.iter().any(is_overdue_when_slow));
    }

    #[test]
    fn borrowing_leaves_a_share_free_and_is_wanted_back_when_others_use_that() {
        let budget = budget(800);
        let borrowed: Vec<_> = (0..7).map(|_| stream(&budget, "greedy", 100).unwrap()).collect();
        assert!(stream(&budget, "greedy", 1).is_err());
        assert!(!is_overdue_when_slow(&borrowed[0]));

        let modest = stream(&budget, "modest", 100).unwrap();
        assert!(is_overdue_when_slow(&borrowed[0]));
        assert!(!is_overdue_when_slow(&modest));
        drop(modest);
        let _connections = budget.admit(60).unwrap();
        assert!(is_overdue_when_slow(&borrowed[0]));
    }

    #[test]
    fn clients_that_fill_the_budget_within_their_shares_are_hurried_until_it_has_room() {
        let budget = budget(800);
        let modest = stream(&budget, "modest", 8).unwrap();
        let users = (0..8).map(|number| format!("user {number}"));
        let mut large: Vec<_> = users.map(|user| stream(&budget, &user, 99).unwrap()).collect();
        assert!(budget.admit(1).is_err());
        assert!(large.iter().all(is_overdue_when_slow));
        assert!(!is_overdue_when_slow(&modest));

        large.pop();
        assert!(!large.iter().any(is_overdue_when_slow));
    }

    #[test]
    fn small_streams_are_not_hurried_when_others_fill_the_budget() {
        let budget = budget(800);
        let small = stream(&budget, "one", 10).unwrap();
        let _backlogs = budget.charge_backlog(790).unwrap();
        assert!(!is_overdue_when_slow(&small));
    }

    #[test]
    fn a_stream_that_is_alone_may_take_the_whole_budget_until_a_waiter_lacks_room() {
        let budget = budget(800);
        let mut alone = stream(&budget, "one", 720).unwrap();
        assert_eq!(alone.grow_to(801), Err(OverBudget));
        assert!(!is_overdue_when_slow(&alone));
        let waiting = ask(&budget, "two", 100);
        assert!(granted(&waiting).is_none());
        assert!(is_overdue_when_slow(&alone));
    }

    #[test]
    fn spare_memory_leaves_room_for_connections_and_reservations() {
        let budget = budget(1600);
        let _spare = budget.charge_spare(100).unwrap();
        assert!(budget.charge_spare(1).is_err());
        let _connections = budget.admit(1200).unwrap();
        assert!(budget.admit(1).is_err());
        assert!(granted(&ask(&budget, "one", 300)).is_some());
    }
}
