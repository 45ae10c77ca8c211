//! The connections that have not signed a request yet. When file descriptors or the budget's memory run short, the
//! oldest makes way for a new one.
//!
//! Invariants:
//! - A connection's eviction switch is in the queue, or in its own [`Stranger`] once it has signed a request, or has
//!   been used. Dropping the switch ends the connection.
//! - Every stranger in `admitted` has its switch in the queue.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kantele_runtime::descriptors::{Peer, is_reserved};
use kantele_runtime::{Stop, StopToken};

use crate::budget::{Budget, Charge, OverBudget};

/// How long a stranger keeps its memory in any case. In a burst of honest clients, each has signed a request by then.
const TIME_TO_SIGN: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Queue {
    /// The eviction switch of each stranger, by the number of its arrival.
    switches: BTreeMap<u64, Stop>,
    /// The strangers that hold memory of the budget, and since when. Closing any other would free none.
    admitted: BTreeMap<u64, Instant>,
    arrivals: u64,
}

impl Queue {
    fn remove(&mut self, arrival: u64) -> Option<Stop> {
        self.admitted.remove(&arrival);
        self.switches.remove(&arrival)
    }
}

/// A clone is the same queue of strangers.
#[derive(Clone, Default)]
pub struct Strangers(Arc<Mutex<Queue>>);

/// A new connection that cannot keep its file descriptor.
pub struct NoDescriptor(pub TcpStream);

impl Strangers {
    /// Adds a connection. It must end when the token says so, and hold the token for as long as its socket.
    pub(super) fn enter(&self) -> (Stranger, StopToken) {
        let switch = Stop::default();
        let eviction = switch.token();
        let mut queue = self.0.lock().unwrap();
        queue.arrivals += 1;
        let arrival = queue.arrivals;
        let displaced = queue.switches.insert(arrival, switch);
        debug_assert!(displaced.is_none());

        let stranger = Stranger {
            among: self.clone(),
            arrival,
            spared: OnceCell::new(),
        };
        (stranger, eviction)
    }

    /// Gives a new connection a descriptor that it may keep, by closing strangers if need be.
    pub(super) async fn make_room_for(&self, mut stream: TcpStream) -> Result<TcpStream, NoDescriptor> {
        while is_reserved(&stream, Peer::Remote) {
            let Some(oldest) = self.take_oldest() else {
                return Err(NoDescriptor(stream));
            };
            log::warn!("file descriptors are short, so a connection that has signed no request is closed");
            oldest.stop().await;
            // A duplicate gets the lowest free descriptor, such as the one that has just been closed.
            if let Ok(duplicate) = stream.try_clone() {
                stream = duplicate;
            }
        }
        Ok(stream)
    }

    fn take_oldest(&self) -> Option<Stop> {
        let mut queue = self.0.lock().unwrap();
        let (&arrival, _) = queue.switches.first_key_value()?;
        queue.remove(arrival)
    }

    /// The switch of the oldest stranger that holds memory, if it has had its time to sign a request.
    fn take_oldest_admitted(&self) -> Option<Stop> {
        let mut queue = self.0.lock().unwrap();
        let (&arrival, since) = queue.admitted.first_key_value()?;
        if since.elapsed() < TIME_TO_SIGN {
            return None;
        }
        queue.remove(arrival)
    }
}

/// One connection's place among the strangers.
pub struct Stranger {
    among: Strangers,
    arrival: u64,
    /// The connection's eviction switch, once it has signed a request. Kept, since dropping it ends the connection.
    spared: OnceCell<Option<Stop>>,
}

impl Stranger {
    /// Charges the budget for this connection, and closes other strangers if need be.
    pub(super) async fn admit(&self, budget: &Arc<Budget>, bytes: usize) -> Result<Charge, OverBudget> {
        loop {
            if let Ok(charge) = budget.admit(bytes) {
                self.note_admission();
                return Ok(charge);
            }
            let oldest = self.among.take_oldest_admitted().ok_or(OverBudget)?;
            log::warn!("connection_memory_mib is used up, so a connection that has signed no request is closed");
            oldest.stop().await;
        }
    }

    fn note_admission(&self) {
        let mut queue = self.among.0.lock().unwrap();
        // A listener may be evicting this connection already.
        if queue.switches.contains_key(&self.arrival) {
            queue.admitted.insert(self.arrival, Instant::now());
        }
    }

    pub fn note_signed_request(&self) {
        self.spared.get_or_init(|| self.leave_queue());
    }

    fn leave_queue(&self) -> Option<Stop> {
        self.among.0.lock().unwrap().remove(self.arrival)
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.leave_queue();
    }
}
