//! Lets one client process at a time create its ring and first buffer.
//!
//! The stock client gives these the same names in every process, and does not create them exclusively. It creates
//! them only after the reply to its hello, so holding that reply back keeps two processes from sharing one file.
//! It also unlinks those names when it leaves, whoever has them by then. A server that can open a file only by its name
//! therefore keeps each client of a crowd waiting until the whole crowd is in.
//!
//! Invariants:
//! - At most one process has the turn, and for no longer than [`TURN_MAX`].
//! - Processes get the turn in the order of their hellos. A process that gets it goes to the back of the line with all
//!   of its sessions, so each process ahead of a client costs that client one turn at most.
//! - The line has one place for each session that is waiting, and so no more places than there are connections.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use kantele_runtime::sleep;

use crate::peer::ProcessId;

/// A client that takes longer loses its turn, so that it cannot keep others out.
const TURN_MAX: Duration = Duration::from_secs(1);
const TURN_CHECK_INTERVAL: Duration = Duration::from_millis(1);
/// A crowd is in when nobody has had a turn for this long.
const QUIET: Duration = Duration::from_millis(50);
const CROWD_WAIT_MAX: Duration = Duration::from_secs(2);
const CROWD_CHECK_INTERVAL: Duration = Duration::from_millis(5);
/// How the stock client's names begin. A client that chooses other names needs no turn.
pub const STOCK_NAME_PREFIX: &[u8] = b"/gs";

#[derive(Clone, Copy, PartialEq, Eq)]
struct Turn {
    pid: ProcessId,
    ends: Instant,
}

/// One session's place in the line.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    pid: ProcessId,
    ticket: u64,
}

#[derive(Default)]
struct Turns {
    /// The current turn, or else the last one with the time at which it ended.
    latest: Option<Turn>,
    line: VecDeque<Place>,
    tickets_issued: u64,
}

pub struct Admission {
    turns: Mutex<Turns>,
    /// Whether the server can open a file whose name has gone. If so, nobody waits for a crowd.
    opens_without_name: bool,
}

impl Admission {
    pub fn new(opens_without_name: bool) -> Self {
        Self {
            turns: Mutex::default(),
            opens_without_name,
        }
    }

    /// Waits until a process has the turn. A process that opens several devices shares one turn between them.
    pub async fn enter(&self, pid: ProcessId) -> AdmissionTurn<'_> {
        let waiter = self.join_line(pid);
        loop {
            if let Some(turn) = waiter.try_enter(Instant::now()) {
                return turn;
            }
            sleep(TURN_CHECK_INTERVAL).await;
        }
    }

    fn join_line(&self, pid: ProcessId) -> Waiter<'_> {
        let mut turns = self.turns.lock().unwrap();
        turns.tickets_issued += 1;
        let place = Place {
            pid,
            ticket: turns.tickets_issued,
        };
        turns.line.push_back(place);
        Waiter { admission: self, place }
    }

    /// Returns when the clients that started together are all in, so that none removes a name that another still needs.
    pub async fn wait_for_crowd(&self) {
        let began = Instant::now();
        while !self.is_crowd_in(began, Instant::now()) {
            sleep(CROWD_CHECK_INTERVAL).await;
        }
    }

    fn is_crowd_in(&self, wait_began: Instant, now: Instant) -> bool {
        if self.opens_without_name || now >= wait_began + CROWD_WAIT_MAX {
            return true;
        }
        let latest = self.turns.lock().unwrap().latest;
        latest.is_none_or(|turn| now >= turn.ends + QUIET)
    }
}

/// A session that stands in the line. Dropping this takes it out.
struct Waiter<'a> {
    admission: &'a Admission,
    place: Place,
}

impl<'a> Waiter<'a> {
    /// Joins the turn that the session's process has, or begins a turn if that process is next.
    fn try_enter(&self, now: Instant) -> Option<AdmissionTurn<'a>> {
        let pid = self.place.pid;
        let mut turns = self.admission.turns.lock().unwrap();
        let turn = match turns.latest {
            Some(current) if now < current.ends => current,
            _ => {
                let next = turns.line.front().expect("this session stands in the line");
                if next.pid != pid {
                    return None;
                }
                // The sort is stable, so the other processes keep their order.
                turns.line.make_contiguous().sort_by_key(|place| place.pid == pid);
                let ends = now + TURN_MAX;
                *turns.latest.insert(Turn { pid, ends })
            }
        };
        if turn.pid != pid {
            return None;
        }
        Some(AdmissionTurn {
            admission: self.admission,
            turn,
        })
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut turns = self.admission.turns.lock().unwrap();
        turns.line.retain(|place| *place != self.place);
    }
}

/// A process's turn. Dropping this ends the turn, unless it has ended already.
pub struct AdmissionTurn<'a> {
    admission: &'a Admission,
    turn: Turn,
}

impl Drop for AdmissionTurn<'_> {
    fn drop(&mut self) {
        let mut turns = self.admission.turns.lock().unwrap();
        if let Some(latest) = &mut turns.latest
            && *latest == self.turn
        {
            latest.ends = latest.ends.min(Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A session that says hello, and gives up unless it gets the turn at once.
    fn try_enter(admission: &Admission, pid: i32, now: Instant) -> Option<AdmissionTurn<'_>> {
        admission.join_line(ProcessId(pid)).try_enter(now)
    }

    /// A time so far ahead that a turn which is dropped ends before it.
    fn later() -> Instant {
        Instant::now() + Duration::from_secs(3600)
    }

    #[test]
    fn one_process_at_a_time_until_it_leaves_or_its_turn_ends() {
        let admission = Admission::new(true);
        let start = later();
        let first = try_enter(&admission, 1, start).unwrap();
        let _same_process = try_enter(&admission, 1, start).unwrap();
        assert!(try_enter(&admission, 2, start).is_none());

        let second = try_enter(&admission, 2, start + TURN_MAX).unwrap();
        drop(first);
        assert!(
            try_enter(&admission, 3, start + TURN_MAX).is_none(),
            "a late leaver ended someone else's turn"
        );
        drop(second);
        assert!(try_enter(&admission, 3, start + TURN_MAX).is_some());
    }

    #[test]
    fn a_process_that_keeps_saying_hello_costs_another_one_turn() {
        let admission = Admission::new(true);
        let start = later();
        let greedy: Vec<_> = (0..100).map(|_| admission.join_line(ProcessId(1))).collect();
        let modest = admission.join_line(ProcessId(2));
        assert!(modest.try_enter(start).is_none());
        let _stalled = greedy[0].try_enter(start).unwrap();

        // The greedy process looks first, with sessions that are older and newer than the modest one.
        let after_turn = start + TURN_MAX;
        assert!(greedy.iter().all(|waiter| waiter.try_enter(after_turn).is_none()));
        assert!(try_enter(&admission, 1, after_turn).is_none());
        assert!(modest.try_enter(after_turn).is_some());
    }

    #[test]
    fn a_session_that_stops_waiting_holds_up_nobody() {
        let admission = Admission::new(true);
        let first = admission.join_line(ProcessId(1));
        let second = admission.join_line(ProcessId(2));
        assert!(second.try_enter(later()).is_none());
        drop(first);
        assert!(second.try_enter(later()).is_some());
    }

    #[test]
    fn a_crowd_is_in_after_50_quiet_ms_or_2_s() {
        let admission = Admission::new(false);
        let start = later();
        let _stalled = try_enter(&admission, 1, start).unwrap();
        let turn_end = start + TURN_MAX;
        assert!(!admission.is_crowd_in(start, turn_end + Duration::from_millis(49)));
        assert!(admission.is_crowd_in(start, turn_end + Duration::from_millis(50)));

        let _next = try_enter(&admission, 2, start + Duration::from_millis(1500)).unwrap();
        assert!(!admission.is_crowd_in(start, start + Duration::from_millis(1999)));
        assert!(admission.is_crowd_in(start, start + Duration::from_secs(2)));
    }
}
