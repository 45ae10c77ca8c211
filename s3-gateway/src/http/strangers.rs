//! The connections that have not signed a request yet. When descriptors run short, the oldest makes way for a new one.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use kantele_runtime::descriptors::{Peer, is_reserved};
use kantele_runtime::{Stop, StopToken};

#[derive(Default)]
struct Queue {
    by_arrival: BTreeMap<u64, Stop>,
    arrivals: u64,
}

#[derive(Clone, Default)]
pub struct Strangers(Arc<Mutex<Queue>>);

/// One connection's place among the strangers.
pub struct Stranger {
    among: Strangers,
    arrival: u64,
    /// Taken out of the queue once the connection has signed a request. Dropping it would end the connection.
    spared: OnceCell<Option<Stop>>,
}

impl Strangers {
    /// The connection must end when the token says so, and hold the token for as long as its socket.
    pub fn enter(&self) -> (Stranger, StopToken) {
        let mut queue = self.0.lock().unwrap();
        queue.arrivals += 1;
        let arrival = queue.arrivals;
        let eviction = queue.by_arrival.entry(arrival).or_default().token();
        (
            Stranger {
                among: self.clone(),
                arrival,
                spared: OnceCell::new(),
            },
            eviction,
        )
    }

    /// Gives a new connection a descriptor that it may keep, or gives it back as the error.
    pub async fn make_room_for(&self, mut stream: TcpStream) -> Result<TcpStream, TcpStream> {
        while is_reserved(&stream, Peer::Remote) {
            let Some((_, oldest)) = ({ self.0.lock().unwrap().by_arrival.pop_first() }) else {
                return Err(stream);
            };
            log::warn!("file descriptors are short, so a connection that has signed no request is closed");
            oldest.stop().await;
            stream = stream.try_clone().unwrap_or(stream);
        }
        Ok(stream)
    }
}

impl Stranger {
    fn leave_queue(&self) -> Option<Stop> {
        self.among.0.lock().unwrap().by_arrival.remove(&self.arrival)
    }

    pub fn note_signed_request(&self) {
        self.spared.get_or_init(|| self.leave_queue());
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.leave_queue();
    }
}
