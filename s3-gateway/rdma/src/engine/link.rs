//! The queue pair that a transfer has to itself, and where it goes afterwards.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use async_lock::{MutexGuardArc, SemaphoreGuardArc};

use super::adapter::{Adapter, PairedSlot};
use super::workshop::Kept;
use crate::Error;
use crate::verbs::{DcAddress, DcInitiator, Dialled, QueuePair};

/// Dropping it has the queue pair destroyed a moment later, in the device's workshop.
pub(crate) enum Link {
    Dialled(SocketAddr, Kept<Dialled>),
    Dc(Kept<DcInitiator>),
    /// With the slot of its session, which is empty meanwhile.
    Paired(Kept<QueuePair>, MutexGuardArc<PairedSlot>),
}

impl Link {
    pub fn queue_pair(&mut self) -> &mut QueuePair {
        match self {
            Self::Dialled(_, connection) => connection.queue_pair(),
            Self::Dc(initiator) => &mut initiator.queue_pair,
            Self::Paired(queue_pair, _) => queue_pair,
        }
    }
}

/// What a transfer holds beside its link, for as long as the NIC may work for it.
pub(crate) struct Lease {
    pub adapter: Arc<Adapter>,
    /// Given exactly if the link is a DC initiator.
    pub destination: Option<DcAddress>,
    pub _turn: SemaphoreGuardArc,
}

impl Lease {
    /// For a link that has nothing in flight, and has met no error.
    pub fn give_back(self, link: Link) {
        match link {
            Link::Dialled(peer, connection) => self.adapter.keep_connection(peer, connection),
            Link::Dc(initiator) => self.adapter.initiators.give_back(initiator),
            Link::Paired(queue_pair, mut slot) => *slot = Some((queue_pair, Instant::now())),
        }
    }

    /// Notes that the peer has answered on this device.
    pub fn note_answer(&self) {
        if let Some(destination) = &self.destination {
            self.adapter.silences.forget(destination.handle.peer);
        }
    }

    pub fn note_failure(&self, error: &Error) {
        if let (Some(destination), Error::NoAnswer | Error::TimedOut) = (&self.destination, error) {
            self.adapter.silences.note(destination.handle.peer);
        }
    }
}
