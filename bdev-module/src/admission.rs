//! Lets one client process at a time create its ring and first buffer.
//!
//! The stock client gives these the same names in every process, and does not create them exclusively. It creates
//! them only after the reply to its hello, so holding that reply back keeps two processes from sharing one file.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use kantele_runtime::sleep;

/// A client that takes longer loses its turn, so that it cannot keep others out.
const TURN: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Turn {
    pid: i32,
    ends: Instant,
}

#[derive(Default)]
pub struct Admission(Mutex<Option<Turn>>);

impl Admission {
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
        let mut current = self.0.lock().unwrap();
        current.take_if(|turn| turn.ends <= now);
        Some(*current.get_or_insert(Turn { pid, ends: now + TURN })).filter(|turn| turn.pid == pid)
    }

    pub fn leave(&self, turn: Turn) {
        self.0.lock().unwrap().take_if(|current| *current == turn);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_process_at_a_time_until_it_leaves_or_its_turn_ends() {
        let (admission, start) = (Admission::default(), Instant::now());
        let first = admission.try_enter(1, start).unwrap();
        assert!(admission.try_enter(1, start).is_some() && admission.try_enter(2, start).is_none());

        let second = admission.try_enter(2, start + TURN).unwrap();
        admission.leave(first);
        assert!(admission.try_enter(3, start + TURN).is_none(), "a late leaver ended someone else's turn");
        admission.leave(second);
        assert!(admission.try_enter(3, start + TURN).is_some());
    }
}
