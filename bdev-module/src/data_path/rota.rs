//! Keeps a process with many sessions from making a reactor's turns long for everyone else.
//!
//! The executor polls sessions oldest first, and gives all of them the same time in one turn. Once enough sessions of a
//! process have fed their devices, the rest are deferred, and the next turn begins with the first of those.
//!
//! Invariants:
//! - In one turn, the rota allows at most [`SESSIONS_PER_TURN`] sessions of a process to feed their devices.
//! - A session with work is allowed to feed before any other session of its process is allowed twice.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use super::per_process::PerProcess;
use crate::peer::ProcessId;

const SESSIONS_PER_TURN: usize = 16;

/// How far one process has come in the current turn.
#[derive(Default)]
struct Rota {
    /// The time of the turn.
    turn: Cell<Option<Instant>>,
    sessions_fed: Cell<usize>,
    /// The seats before this one have had their share in earlier turns.
    first_seat: Cell<u64>,
    /// The first seat that came too late in this turn.
    first_deferred: Cell<Option<u64>>,
    seats_issued: Cell<u64>,
}

/// One session's place in the rota of its process.
pub struct RotaSeat {
    rota: Rc<Rota>,
    /// Older sessions have lower numbers.
    number: u64,
}

impl RotaSeat {
    /// The seat of a new session of this process, on the calling thread.
    pub fn new(pid: ProcessId) -> Self {
        thread_local!(static ROTAS: PerProcess<Rota> = PerProcess::default());
        let rota = ROTAS.with(|rotas| rotas.of(pid));
        rota.seats_issued.update(|count| count + 1);
        let number = rota.seats_issued.get();
        Self { rota, number }
    }

    /// Whether the process has so many sessions on this thread that they must take turns.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        Rc::strong_count(&self.rota) > SESSIONS_PER_TURN
    }

    /// Whether a session that has work may feed its device in the turn at `now`.
    pub fn may_feed(&self, now: Instant) -> bool {
        let rota = &*self.rota;
        if rota.turn.get() != Some(now) {
            rota.turn.set(Some(now));
            rota.sessions_fed.set(0);
            // If nobody was deferred, the round is over, and a new one begins with the oldest session.
            rota.first_seat.set(rota.first_deferred.take().unwrap_or(0));
        }
        if self.number < rota.first_seat.get() {
            return false;
        }
        if rota.sessions_fed.get() < SESSIONS_PER_TURN {
            return true;
        }
        if rota.first_deferred.get().is_none() {
            rota.first_deferred.set(Some(self.number));
        }
        false
    }

    /// Notes that the session has used its share of the turn. One that could start nothing costs its process nothing.
    pub fn note_fed(&self) {
        self.rota.sessions_fed.update(|count| count + 1);
    }
}
