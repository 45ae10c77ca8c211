//! The connections that have not signed a request yet. When descriptors run short, the oldest makes way for a new one.
//!
//! Invariants:
//! - A connection's eviction switch is in the queue, or in its own [`Stranger`] once it has signed a request, or has
//!   been used. Dropping the switch ends the connection.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use kantele_runtime::descriptors::{Peer, is_reserved};
use kantele_runtime::{Stop, StopToken};

#[derive(Default)]
struct Queue {
    /// The eviction switch of each stranger, by the number of its arrival.
    switches: BTreeMap<u64, Stop>,
    arrivals: u64,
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
        let (_, switch) = self.0.lock().unwrap().switches.pop_first()?;
        Some(switch)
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
    pub fn note_signed_request(&self) {
        self.spared.get_or_init(|| self.leave_queue());
    }

    fn leave_queue(&self) -> Option<Stop> {
        self.among.0.lock().unwrap().switches.remove(&self.arrival)
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.leave_queue();
    }
}
