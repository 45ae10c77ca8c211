//! The budget's accounts, and the rules by which memory is granted.
//!
//! Invariants:
//! - No grant takes the sum of all accounts past the limit. Only lowering the limit leaves the sum above it.
//! - `reserved` is the sum of what the clients have reserved.
//! - A client has an account only while it holds a reservation or waits for one.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::task::Waker;

/// Whom a reservation counts against: one user, at one address.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Client {
    pub user: String,
    pub address: IpAddr,
}

/// What some memory is for. Each purpose has its own ceiling.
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
    accounts: BTreeMap<Client, Account>,
    waiters: usize,
    last_ticket: Ticket,
}

impl Ledger {
    fn used(&self) -> usize {
        self.connections + self.backlogs + self.spare + self.reserved
    }

    pub fn is_tight(&self) -> bool {
        self.used() > self.limit / 4
    }

    pub fn has_waiters(&self) -> bool {
        self.waiters > 0
    }

    /// Whether a charge for `purpose`, which holds `held` bytes so far, may have `more`.
    pub fn has_room(&self, purpose: &Purpose, held: usize, more: usize) -> bool {
        let is_within_limit = self.used() + more <= self.limit;
        match purpose {
            Purpose::Connection => is_within_limit && self.connections + more <= self.limit / 4 * 3,
            Purpose::Backlog => is_within_limit,
            Purpose::Spare => is_within_limit && self.spare + self.reserved + more <= self.limit / 16,
            Purpose::Reservation(_) => self.has_room_to_reserve(held, more),
        }
    }

    fn has_room_to_reserve(&self, held: usize, more: usize) -> bool {
        let is_alone = self.reserved == held;
        let is_within_ceiling = self.spare + self.reserved + more <= self.limit / 4;
        self.used() + more <= self.limit && (is_alone || is_within_ceiling)
    }

    pub fn add(&mut self, purpose: &Purpose, bytes: usize) {
        *self.total_for(purpose) += bytes;
        if let Purpose::Reservation(client) = purpose {
            self.account(client).reserved += bytes;
        }
    }

    pub fn subtract(&mut self, purpose: &Purpose, bytes: usize) {
        *self.total_for(purpose) -= bytes;
        if let Purpose::Reservation(client) = purpose {
            self.account(client).reserved -= bytes;
            self.close_if_unused(client);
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
    ///
    /// The turn goes to the client that holds least, and among equals to the one that has waited longest. Nobody
    /// overtakes that client, so small reservations cannot keep a large one out.
    pub fn next_to_serve(&self) -> Option<(Ticket, &Waker)> {
        if !self.has_waiters() {
            return None;
        }
        let candidates = self.accounts.values().filter_map(|account| {
            let (&ticket, waiter) = account.queue.first_key_value()?;
            let is_within_share = account.reserved == 0 || account.reserved + waiter.bytes <= self.limit / 8;
            is_within_share.then_some((account.reserved, ticket, waiter))
        });
        let (_, ticket, waiter) = candidates.min_by_key(|&(reserved, ticket, _)| (reserved, ticket))?;
        let has_room = self.has_room_to_reserve(0, waiter.bytes);
        has_room.then_some((ticket, &waiter.waker))
    }

    fn total_for(&mut self, purpose: &Purpose) -> &mut usize {
        match purpose {
            Purpose::Connection => &mut self.connections,
            Purpose::Backlog => &mut self.backlogs,
            Purpose::Spare => &mut self.spare,
            Purpose::Reservation(_) => &mut self.reserved,
        }
    }

    fn account(&mut self, client: &Client) -> &mut Account {
        self.accounts.entry(client.clone()).or_default()
    }

    fn close_if_unused(&mut self, client: &Client) {
        let account = &self.accounts[client];
        if account.reserved == 0 && account.queue.is_empty() {
            self.accounts.remove(client);
        }
        if self.accounts.is_empty() {
            assert_eq!(self.reserved, 0);
            assert_eq!(self.waiters, 0);
        }
    }
}
