//! Sharing a limited number of turns among the clients of one thread, so that those that stall leave room for others.
//!
//! A client that is alone gets a large part of the turns. The rest is a reserve, from which a client may take only
//! while it holds fewer turns than are still free. So each further client that stalls takes at most half of what is
//! left, and busy clients end up with equal parts. Nobody is refused: a request that cannot have a turn waits.
//!
//! The clients of one machine can stall together, and so take all of those turns. There are therefore a few *spare*
//! turns beyond the total, for machines that hold next to none. A machine that is alone never gets them.
//!
//! Invariants:
//! - The free turns and those that the clients hold add up to the total and the spare turns.
//! - A machine holds what its clients hold.
//! - A client is in the queue exactly if it has waiters, and then the limits do not admit it. So a newcomer that is
//!   admitted overtakes nobody who could have had its turn.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::rc::Rc;

use futures_channel::oneshot;
use kantele_token::Peer;

use crate::error::Error;

#[derive(Clone, Copy)]
pub struct Limits {
    pub total: usize,
    /// What a client that is alone may hold. The rest of the total is the reserve.
    pub client_max: usize,
}

impl Limits {
    /// Whether a client that holds `held` may take one more of the `free`.
    pub fn admit(self, held: usize, free: usize) -> bool {
        let reserve = self.total - self.client_max;
        held < self.client_max && (free > reserve || held < free)
    }
}

/// What counts as one client: what stalls together.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ClientId {
    /// Keeps a token that names another machine's peer from using up that peer's turns.
    http_peer: IpAddr,
    /// `None` for the shim.
    peer: Option<Peer>,
}

impl ClientId {
    pub fn new(http_peer: IpAddr, peer: Peer) -> Self {
        match peer {
            Peer::Paired(_) => Self::of_shim(http_peer),
            _ => Self {
                http_peer,
                peer: Some(peer),
            },
        }
    }

    /// The shim has a session for each request in flight, and nothing tells which are of one process.
    pub fn of_shim(http_peer: IpAddr) -> Self {
        Self { http_peer, peer: None }
    }
}

/// The clients of one HTTP address.
#[derive(Default)]
struct Machine {
    held: Cell<usize>,
}

#[derive(Default)]
struct Client {
    machine: Rc<Machine>,
    held: Cell<usize>,
    /// How often the client has answered, on any of its turns.
    answers: Cell<u64>,
    /// Oldest first. Some may have given up.
    waiters: RefCell<VecDeque<oneshot::Sender<Turn>>>,
}

impl Client {
    fn next_waiter(&self) -> Option<oneshot::Sender<Turn>> {
        let mut waiters = self.waiters.borrow_mut();
        std::iter::from_fn(|| waiters.pop_front()).find(|waiter| !waiter.is_canceled())
    }

    fn has_waiters(&self) -> bool {
        !self.waiters.borrow().is_empty()
    }
}

pub struct Turns {
    limits: Limits,
    spare: usize,
    /// With the spare turns.
    free: Cell<usize>,
    /// Idle clients stay until their room is needed, so that a request allocates nothing.
    clients: RefCell<HashMap<ClientId, Rc<Client>>>,
    machines: RefCell<HashMap<IpAddr, Rc<Machine>>>,
    /// The clients that have waiters. One that is served goes to the back.
    queue: RefCell<VecDeque<Rc<Client>>>,
}

impl Turns {
    pub fn new(limits: Limits, spare: usize) -> Rc<Self> {
        assert!(0 < limits.client_max && limits.client_max <= limits.total);
        assert!(spare <= limits.client_max);
        Rc::new(Self {
            limits,
            spare,
            free: Cell::new(limits.total + spare),
            machines: RefCell::default(),
            clients: RefCell::default(),
            queue: RefCell::default(),
        })
    }

    pub fn are_all_free(&self) -> bool {
        self.free.get() == self.limits.total + self.spare
    }

    /// Waits for a turn. This fails only if the client is found silent meanwhile: see [`Turn::note_silence`].
    pub async fn take(self: &Rc<Self>, id: ClientId) -> Result<Turn, Error> {
        let client = self.client(id);
        if self.admits(&client) {
            debug_assert!(!client.has_waiters());
            return Ok(Turn::new(self, client));
        }
        self.enqueue(client).await.map_err(|oneshot::Canceled| Error::TimedOut)
    }

    fn client(&self, id: ClientId) -> Rc<Client> {
        let mut clients = self.clients.borrow_mut();
        if let Some(client) = clients.get(&id) {
            return client.clone();
        }
        if clients.len() == clients.capacity() {
            clients.retain(|_, client| Rc::strong_count(client) > 1);
        }
        let client = Rc::new(Client {
            machine: self.machine(id.http_peer),
            ..Client::default()
        });
        clients.insert(id, client.clone());
        client
    }

    fn machine(&self, http_peer: IpAddr) -> Rc<Machine> {
        let mut machines = self.machines.borrow_mut();
        if machines.len() == machines.capacity() {
            machines.retain(|_, machine| Rc::strong_count(machine) > 1);
        }
        machines.entry(http_peer).or_default().clone()
    }

    fn admits(&self, client: &Client) -> bool {
        let free = self.free.get();
        let is_client_admitted = self.limits.admit(client.held.get(), free.saturating_sub(self.spare));
        // Like a client in the reserve, a machine takes at most half of the spare turns that are left.
        is_client_admitted || client.machine.held.get() < free.min(self.spare)
    }

    fn enqueue(&self, client: Rc<Client>) -> oneshot::Receiver<Turn> {
        if !client.has_waiters() {
            self.queue.borrow_mut().push_back(client.clone());
        }
        let mut waiters = client.waiters.borrow_mut();
        // While no turn comes back, waiters that give up must not make the list grow.
        if waiters.len() == waiters.capacity() {
            waiters.retain(|waiter| !waiter.is_canceled());
        }
        let (sender, receiver) = oneshot::channel();
        waiters.push_back(sender);
        receiver
    }

    fn count_taken(&self, client: &Client) {
        debug_assert!(self.admits(client));
        self.free.update(|free| free - 1);
        client.held.update(|held| held + 1);
        client.machine.held.update(|held| held + 1);
    }

    fn give_back(self: &Rc<Self>, client: &Client, count: usize) {
        client.held.update(|held| held - count);
        client.machine.held.update(|held| held - count);
        self.free.update(|free| free + count);
        debug_assert!(self.free.get() <= self.limits.total + self.spare);
        self.serve_queue();
    }

    fn serve_queue(self: &Rc<Self>) {
        while let Some(client) = self.dequeue_admitted() {
            let waiter = client.next_waiter();
            if client.has_waiters() {
                self.queue.borrow_mut().push_back(client.clone());
            }
            if let Some(waiter) = waiter {
                let sent = waiter.send(Turn::new(self, client));
                debug_assert!(sent.is_ok(), "the waiter is of this thread, and has not given up");
            }
        }
    }

    /// Takes the first client that the limits admit out of the queue.
    fn dequeue_admitted(&self) -> Option<Rc<Client>> {
        if self.free.get() == 0 {
            return None;
        }
        let mut queue = self.queue.borrow_mut();
        let place = queue.iter().position(|client| self.admits(client))?;
        queue.remove(place)
    }
}

/// One request's turn, with any further ones that it has taken for a while.
pub struct Turn {
    turns: Rc<Turns>,
    client: Rc<Client>,
    /// At least one.
    count: usize,
    /// The client's count of answers when this turn began, or last had an answer.
    answers_seen: u64,
}

impl Turn {
    fn new(turns: &Rc<Turns>, client: Rc<Client>) -> Self {
        turns.count_taken(&client);
        Self {
            turns: turns.clone(),
            answers_seen: client.answers.get(),
            client,
            count: 1,
        }
    }

    /// Whether the request may have one more thing in use than the `in_use` that it has.
    pub fn has_room_beyond(&self, in_use: usize) -> bool {
        in_use < self.count || self.turns.admits(&self.client)
    }

    /// Holds a turn for each of `in_use` things, and never fewer than one. The count may grow by one, and only right
    /// after [`Turn::has_room_beyond`] has allowed it.
    pub fn resize(&mut self, in_use: usize) {
        let wanted = in_use.max(1);
        let held = std::mem::replace(&mut self.count, wanted);
        if wanted > held {
            debug_assert_eq!(wanted, held + 1);
            self.turns.count_taken(&self.client);
        } else if wanted < held {
            self.turns.give_back(&self.client, held - wanted);
        }
    }

    pub fn note_answer(&mut self) {
        self.client.answers.update(|answers| answers + 1);
        self.answers_seen = self.client.answers.get();
    }

    /// Notes that the request has waited for its client in vain. If no other request has had an answer meanwhile, the
    /// client's waiters fail too. Otherwise they would run into the same deadline, one batch after the other.
    pub fn note_silence(&self) {
        if self.client.answers.get() != self.answers_seen {
            return;
        }
        let mut queue = self.turns.queue.borrow_mut();
        queue.retain(|client| !Rc::ptr_eq(client, &self.client));
        self.client.waiters.borrow_mut().clear();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.turns.give_back(&self.client, self.count);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::pin::Pin;

    use futures_util::FutureExt;

    use super::*;

    const LIMITS: Limits = Limits {
        total: 96,
        client_max: 64,
    };

    const SPARE: usize = 8;

    type Waiter<'a> = Pin<Box<dyn Future<Output = Result<Turn, Error>> + 'a>>;

    fn client(number: u128) -> ClientId {
        ClientId::new(Ipv4Addr::LOCALHOST.into(), Peer::Shm(number))
    }

    fn take_all(turns: &Rc<Turns>, id: ClientId) -> Vec<Turn> {
        std::iter::from_fn(|| turns.take(id).now_or_never()?.ok()).collect()
    }

    fn waiter(turns: &Rc<Turns>, id: ClientId) -> Waiter<'_> {
        let mut waiter = Box::pin(turns.take(id));
        assert!((&mut waiter).now_or_never().is_none(), "it did not have to wait");
        waiter
    }

    #[test]
    fn each_further_client_that_stalls_takes_half_of_what_is_left() {
        let turns = Turns::new(LIMITS, SPARE);
        let stalled: Vec<_> = (0..6).map(|number| take_all(&turns, client(number))).collect();
        assert_eq!(stalled.iter().map(Vec::len).collect::<Vec<_>>(), [64, 16, 8, 4, 2, 1]);
        assert_eq!(take_all(&turns, client(6)).len(), 1);
        drop(stalled);
        assert!(turns.are_all_free());
    }

    #[test]
    fn a_machine_whose_clients_all_stall_leaves_turns_to_other_machines() {
        let turns = Turns::new(LIMITS, SPARE);
        let stalled: Vec<_> = (0..16).map(|number| take_all(&turns, client(number))).collect();
        assert_eq!(stalled.iter().map(Vec::len).sum::<usize>(), LIMITS.total);
        let mut stalled_waiter = waiter(&turns, client(16));

        let elsewhere = |host: u8| ClientId::new(Ipv4Addr::new(192, 0, 2, host).into(), Peer::Shm(0));
        let mut others = [1, 2, 3].map(|host| take_all(&turns, elsewhere(host)));
        assert_eq!(others.each_ref().map(Vec::len), [4, 2, 1]);

        let next = waiter(&turns, elsewhere(1));
        others[0].clear();
        assert!((&mut stalled_waiter).now_or_never().is_none());
        assert!(next.now_or_never().unwrap().is_ok());
    }

    #[test]
    fn busy_clients_end_up_with_equal_parts() {
        let turns = Turns::new(LIMITS, SPARE);
        let mut held = [0, 1].map(|number| take_all(&turns, client(number)));
        let mut waiters: [Vec<_>; 2] = [0, 1].map(|number| (0..200).map(|_| waiter(&turns, client(number))).collect());
        for step in 0..200 {
            held[step % 2].pop();
            for (held, waiters) in held.iter_mut().zip(&mut waiters) {
                while let Some(turn) = (&mut waiters[0]).now_or_never() {
                    held.push(turn.unwrap());
                    drop(waiters.remove(0));
                }
            }
        }
        let parts = held.each_ref().map(Vec::len);
        assert!(parts.iter().all(|part| (32..=33).contains(part)), "{parts:?}");
    }

    #[test]
    fn a_request_takes_further_turns_only_within_its_clients_part_and_waiters_get_them_back() {
        let turns = Turns::new(LIMITS, SPARE);
        let mut turn = turns.take(client(0)).now_or_never().unwrap().unwrap();
        let mut in_use = 0;
        while turn.has_room_beyond(in_use) {
            in_use += 1;
            turn.resize(in_use);
        }
        assert_eq!(in_use, 64);

        let next = waiter(&turns, client(0));
        turn.resize(63);
        assert!(!turn.has_room_beyond(63), "the request overtook a waiter");
        assert!(next.now_or_never().unwrap().is_ok());
    }

    #[test]
    fn a_waiter_that_gives_up_loses_no_turn() {
        let turns = Turns::new(LIMITS, SPARE);
        let held = take_all(&turns, client(0));
        drop(waiter(&turns, client(0)));
        let never_collects = waiter(&turns, client(0));
        drop(held);
        drop(never_collects);
        assert!(turns.are_all_free());
    }

    #[test]
    fn only_the_waiters_of_a_client_that_is_wholly_silent_fail() {
        let turns = Turns::new(LIMITS, SPARE);
        let mut silent = take_all(&turns, client(0));
        let _others = take_all(&turns, client(1));
        let mut own_waiter = waiter(&turns, client(0));
        let other_waiter = waiter(&turns, client(1));

        silent[1].note_answer();
        silent[0].note_silence();
        assert!((&mut own_waiter).now_or_never().is_none());
        silent[1].note_silence();
        assert!(matches!(own_waiter.now_or_never(), Some(Err(Error::TimedOut))));
        drop(silent);
        assert!(other_waiter.now_or_never().unwrap().is_ok());
    }

    #[test]
    fn idle_clients_are_forgotten() {
        let turns = Turns::new(LIMITS, SPARE);
        for number in 0..1000 {
            let id = ClientId::new(Ipv4Addr::from_bits(number).into(), Peer::Shm(0));
            assert!(turns.take(id).now_or_never().is_some());
        }
        assert!(turns.machines.borrow().len() < 32);
        assert!(turns.clients.borrow().len() < 16);
    }
}
