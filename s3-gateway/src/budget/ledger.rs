//! The budget's accounts, and the rules by which memory is granted.
//!
//! Invariants:
//! - No grant takes the sum of all accounts past the limit. Only lowering the limit leaves the sum above it.
//! - `reserved` and `streamed` are the sums of the clients' accounts.
//! - A client has an account only while it holds memory or waits for some.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::task::Waker;

/// Whom a reservation or a stream counts against: one user, at one address.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Client {
    pub user: String,
    pub address: IpAddr,
}

/// What some memory is for. Each purpose has its own ceiling.
#[derive(Clone)]
pub enum Purpose {
    /// The fixed charge of a connection. Together they may take three quarters of the limit.
    Connection,
    /// Bytes that exist already, and that a slow reader has not taken yet. Only the limit bounds them.
    Backlog,
    /// Memory that only saves work, and that its user can do without. It may take a sixteenth of the limit.
    Spare,
    /// What a request needs for a large document. With the spare memory it may take a quarter of the limit, and one
    /// client an eighth. A reservation that is alone may be larger, so that every request can be served.
    Reservation(Client),
    /// A body of unknown length, which grows as it comes and never waits. One client's share of these is an eighth of
    /// the limit. Beyond that the client borrows, as long as another eighth stays free or the stream is alone.
    Stream(Client),
}

/// A place in the queue for reservations. Earlier places have lower numbers.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

struct Waiter {
    bytes: usize,
    waker: Waker,
}

#[derive(Default)]
struct Account {
    reserved: usize,
    streamed: usize,
    queue: BTreeMap<Ticket, Waiter>,
}

/// All amounts are in bytes.
#[derive(Default)]
pub struct Ledger {
    pub limit: usize,
    connections: usize,
    backlogs: usize,
    spare: usize,
    reserved: usize,
    streamed: usize,
    accounts: BTreeMap<Client, Account>,
    waiters: usize,
    last_ticket: Ticket,
}

impl Ledger {
    fn used(&self) -> usize {
        self.connections + self.backlogs + self.spare + self.reserved + self.streamed
    }

    fn free(&self) -> usize {
        self.limit.saturating_sub(self.used())
    }

    /// One client's share of the reservations, and also its share of the streams.
    fn share(&self) -> usize {
        self.limit / 8
    }

    pub fn is_tight(&self) -> bool {
        self.used() > self.limit / 4
    }

    /// Whether memory that is held for `purpose` keeps someone from what they have a right to.
    pub fn is_wanted_back(&self, purpose: &Purpose) -> bool {
        let next = self.next_in_turn().map(|(_, waiter)| waiter);
        match purpose {
            Purpose::Connection | Purpose::Backlog | Purpose::Spare => false,
            Purpose::Reservation(client) => {
                let next_lacks_room = next.is_some_and(|waiter| !self.has_room_to_reserve(waiter.bytes));
                next_lacks_room || self.waits_for_own_share(client)
            }
            Purpose::Stream(client) => {
                let next_lacks_room = next.is_some_and(|waiter| waiter.bytes > self.free());
                // Borrowing leaves a whole share free, so it is others who have taken half of that.
                let is_nearly_full = self.free() < self.share() / 2;
                next_lacks_room || (is_nearly_full && self.streams_much(client))
            }
        }
    }

    /// Whether a client is among those whose streams have to make room in a full budget.
    fn streams_much(&self, client: &Client) -> bool {
        let own = self.streamed_by(client);
        let has_borrowed = own > self.share();
        // Eight shares are the whole budget, so clients can fill it although none of them borrows.
        let all_exceed_a_share = self.streamed > self.share();
        let is_at_least_average = own * self.accounts.len() >= self.streamed;
        has_borrowed || (all_exceed_a_share && is_at_least_average)
    }

    fn waits_for_own_share(&self, client: &Client) -> bool {
        let Some(account) = self.accounts.get(client) else {
            return false;
        };
        let first = account.queue.values().next();
        first.is_some_and(|waiter| !self.is_within_share(account, waiter))
    }

    fn is_within_share(&self, account: &Account, waiter: &Waiter) -> bool {
        account.reserved == 0 || account.reserved + waiter.bytes <= self.share()
    }

    fn streamed_by(&self, client: &Client) -> usize {
        self.accounts.get(client).map_or(0, |account| account.streamed)
    }

    /// Whether a charge for `purpose`, which holds `held` bytes so far, may have `more`.
    pub fn has_room(&self, purpose: &Purpose, held: usize, more: usize) -> bool {
        let is_within_limit = self.used() + more <= self.limit;
        match purpose {
            Purpose::Connection => is_within_limit && self.connections + more <= self.limit / 4 * 3,
            Purpose::Backlog => is_within_limit,
            Purpose::Spare => is_within_limit && self.spare + self.reserved + more <= self.limit / 16,
            // A reservation is granted whole, in its turn.
            Purpose::Reservation(_) => false,
            Purpose::Stream(client) => {
                let is_within_share = self.streamed_by(client) + more <= self.share();
                let leaves_a_share = more + self.share() <= self.free();
                let is_alone = self.streamed == held;
                is_within_limit && (is_within_share || leaves_a_share || is_alone)
            }
        }
    }

    fn has_room_to_reserve(&self, bytes: usize) -> bool {
        let is_alone = self.reserved == 0;
        let is_within_ceiling = self.spare + self.reserved + bytes <= self.limit / 4;
        self.used() + bytes <= self.limit && (is_alone || is_within_ceiling)
    }

    pub fn add(&mut self, purpose: &Purpose, bytes: usize) {
        *self.total_for(purpose) += bytes;
        match purpose {
            Purpose::Reservation(client) => self.account(client).reserved += bytes,
            Purpose::Stream(client) => self.account(client).streamed += bytes,
            Purpose::Connection | Purpose::Backlog | Purpose::Spare => {}
        }
    }

    pub fn subtract(&mut self, purpose: &Purpose, bytes: usize) {
        *self.total_for(purpose) -= bytes;
        match purpose {
            Purpose::Reservation(client) => {
                self.account(client).reserved -= bytes;
                self.close_if_unused(client);
            }
            Purpose::Stream(client) => {
                self.account(client).streamed -= bytes;
                self.close_if_unused(client);
            }
            Purpose::Connection | Purpose::Backlog | Purpose::Spare => {}
        }
    }

    pub fn new_ticket(&mut self) -> Ticket {
        self.last_ticket.0 += 1;
        self.last_ticket
    }

    /// Puts a ticket in the client's queue, or gives it a new waker if it is there.
    pub fn enqueue(&mut self, client: &Client, ticket: Ticket, bytes: usize, waker: Waker) {
        let replaced = self.account(client).queue.insert(ticket, Waiter { bytes, waker });
        if replaced.is_none() {
            self.waiters += 1;
        }
    }

    pub fn dequeue(&mut self, client: &Client, ticket: Ticket) {
        if self.account(client).queue.remove(&ticket).is_some() {
            self.waiters -= 1;
        }
        self.close_if_unused(client);
    }

    /// The ticket whose turn it is, if there is room for it now, and the waker of its task.
    pub fn next_to_serve(&self) -> Option<(Ticket, &Waker)> {
        let (ticket, waiter) = self.next_in_turn()?;
        let has_room = self.has_room_to_reserve(waiter.bytes);
        has_room.then_some((ticket, &waiter.waker))
    }

    /// The waiter whose turn it is, among those that are within their client's share.
    ///
    /// The turn goes to the client that holds least, and among equals to the one that has waited longest. Nobody
    /// overtakes that client, so small reservations cannot keep a large one out.
    fn next_in_turn(&self) -> Option<(Ticket, &Waiter)> {
        if self.waiters == 0 {
            return None;
        }
        let candidates = self.accounts.values().filter_map(|account| {
            let (&ticket, waiter) = account.queue.first_key_value()?;
            let is_within_share = self.is_within_share(account, waiter);
            is_within_share.then_some((account.reserved, ticket, waiter))
        });
        let (_, ticket, waiter) = candidates.min_by_key(|&(reserved, ticket, _)| (reserved, ticket))?;
        Some((ticket, waiter))
    }

    fn total_for(&mut self, purpose: &Purpose) -> &mut usize {
        match purpose {
            Purpose::Connection => &mut self.connections,
            Purpose::Backlog => &mut self.backlogs,
            Purpose::Spare => &mut self.spare,
            Purpose::Reservation(_) => &mut self.reserved,
            Purpose::Stream(_) => &mut self.streamed,
        }
    }

    fn account(&mut self, client: &Client) -> &mut Account {
        self.accounts.entry(client.clone()).or_default()
    }

    fn close_if_unused(&mut self, client: &Client) {
        let account = &self.accounts[client];
        if account.reserved == 0 && account.streamed == 0 && account.queue.is_empty() {
            self.accounts.remove(client);
        }
        if self.accounts.is_empty() {
            assert_eq!(self.reserved, 0);
            assert_eq!(self.streamed, 0);
            assert_eq!(self.waiters, 0);
        }
    }
}
