//! Lets one client process at a time create its ring and first buffer.
//!
//! The stock client gives these the same names in every process, and does not create them exclusively. It creates
//! them only after the reply to its hello, so holding that reply back keeps two processes from sharing one file.
//! It also unlinks those names when it leaves, whoever has them by then. A server that can open a file only by its name
//! therefore keeps each client of a crowd waiting until the whole crowd is in.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use kantele_runtime::sleep;

/// A client that takes longer loses its turn, so that it cannot keep others out.
const TURN: Duration = Duration::from_secs(1);
/// A crowd is in when nobody has had a turn for this long.
const QUIET: Duration = Duration::from_millis(50);
const CROWD_WAIT_MAX: Duration = Duration::from_secs(2);
/// A client that chooses other names needs no turn.
pub const STOCK_NAME_PREFIX: &[u8] = b"/gs";

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Turn {
    pid: i32,
    ends: Instant,
}

pub struct Admission {
    /// The current turn, or the last, with the time at which it ended.
    latest: Mutex<Option<Turn>>,
    opens_without_name: bool,
}

impl Admission {
    pub fn new(opens_without_name: bool) -> Self {
        Self {
            latest: Mutex::default(),
            opens_without_name,
        }
    }

    pub async fn wait_for_others(&self) {
        let limit = Instant::now() + CROWD_WAIT_MAX;
        let is_quiet = |now| now >= limit || self.latest.lock().unwrap().is_none_or(|turn| now >= turn.ends + QUIET);
        while !self.opens_without_name && !is_quiet(Instant::now()) {
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// A process that opens several devices shares one turn between them.
    pub async fn enter(&self, pid: i32) -> Turn {
        loop {
            if let Some(turn) = self.try_enter(pid, Instant::now()) {
                return turn;
            }
            sleep(Duration::from_millis(1)).await;
        }
    }

    fn try_enter(&self, pid: i32, now: Instant) -> Option<Turn> {
        let mut current = self.latest.lock().unwrap();
        current.take_if(|turn| turn.ends <= now);
        Some(*current.get_or_insert(Turn { pid, ends: now + TURN })).filter(|turn| turn.pid == pid)
    }

    pub fn leave(&self, turn: Turn) {
        if let Some(current) = self.latest.lock().unwrap().as_mut().filter(|current| **current == turn) {
            current.ends = turn.ends.min(Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_process_at_a_time_until_it_leaves_or_its_turn_ends() {
        let (admission, start) = (Admission::new(true), Instant::now());
        let first = admission.try_enter(1, start).unwrap();
        assert!(admission.try_enter(1, start).is_some() && admission.try_enter(2, start).is_none());

        let second = admission.try_enter(2, start + TURN).unwrap();
        admission.leave(first);
        assert!(
            admission.try_enter(3, start + TURN).is_none(),
            "a late leaver ended someone else's turn"
        );
        admission.leave(second);
        assert!(admission.try_enter(3, Instant::now().max(start + TURN)).is_some());
    }
}
