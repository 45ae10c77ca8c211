//! The queue pair that a transfer has to itself, what it holds beside that, and where both go afterwards.

use std::net::SocketAddr;
use std::sync::Arc;

use async_lock::MutexGuardArc;
use kantele_verbs::{DcAddress, DcInitiator, Dialled, QueuePair};

use crate::device::{Adapter, Kept, SessionSlot};
use crate::turns::Turn;

/// Dropping a link has its queue pair destroyed a moment later, in the device's workshop.
pub enum Link {
    Dc(Kept<DcInitiator>),
    Dialled {
        listener: SocketAddr,
        connection: Kept<Dialled>,
    },
    Paired {
        queue_pair: Kept<QueuePair>,
        /// The session's slot, which is empty meanwhile.
        slot: MutexGuardArc<SessionSlot>,
    },
}

impl Link {
    pub fn queue_pair(&mut self) -> &mut QueuePair {
        match self {
            Self::Dc(initiator) => &mut initiator.queue_pair,
            Self::Dialled { connection, .. } => connection.queue_pair(),
            Self::Paired { queue_pair, .. } => queue_pair,
        }
    }

    /// Keeps the queue pair for another transfer. It has nothing in flight, and has met no error.
    pub fn give_back(self, adapter: &Adapter) {
        match self {
            Self::Dc(initiator) => adapter.initiators.give_back(initiator),
            Self::Dialled { listener, connection } => adapter.connections.keep_idle(listener, connection),
            Self::Paired { queue_pair, mut slot } => slot.put_back(queue_pair),
        }
    }
}

/// What a transfer holds beside its link, for as long as the NIC may work for it.
pub struct Lease {
    pub adapter: Arc<Adapter>,
    /// Counts the buffers that the transfer has on the wire.
    pub turn: Turn,
    /// Given exactly if the link has been dialled.
    pub connection_turn: Option<Turn>,
    /// Given exactly if the link is a DC initiator.
    pub destination: Option<DcAddress>,
    has_been_answered: bool,
}

impl Lease {
    pub fn new(adapter: Arc<Adapter>, turn: Turn) -> Self {
        Self {
            adapter,
            turn,
            connection_turn: None,
            destination: None,
            has_been_answered: false,
        }
    }

    /// Notes that a request has completed.
    pub fn note_answer(&mut self) {
        self.turn.note_answer();
        if let Some(turn) = &mut self.connection_turn {
            turn.note_answer();
        }
        // This takes a lock, so once is enough.
        if !self.has_been_answered
            && let Some(destination) = &self.destination
        {
            self.adapter.silences.forget(destination.handle.peer);
        }
        self.has_been_answered = true;
    }

    /// Notes that the transfer has waited for its peer in vain.
    pub fn note_silence(&self) {
        self.turn.note_silence();
        if let Some(turn) = &self.connection_turn {
            turn.note_silence();
        }
        if let Some(destination) = &self.destination {
            self.adapter.silences.note(destination.handle.peer);
        }
    }
}
