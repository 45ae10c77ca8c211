//! The segments of one client's memory in which the target has been, or is about to be, the first to touch a page.
//!
//! A request *reserves* such segments before it copies anything. When it ends, those that it has reached are *charged*
//! for good, and the others are free again.
//!
//! Invariants:
//! - A segment counts once in the ledger's share exactly if it is reserved or charged.
//! - At most [`PARKED_MAX`] ledgers are parked.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::budget::{Budget, Share};
use crate::segments::segment_bytes;

const PARKED_MAX: usize = 1024;
const PARKING_TIME: Duration = Duration::from_secs(60);

/// What tells a client's memory from any other, also when it is handed over again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MemoryId {
    pub device: u64,
    pub inode: u64,
    pub bytes: usize,
}

#[derive(Default)]
struct Entry {
    /// The running requests that have reserved the segment.
    reservations: usize,
    is_charged: bool,
}

pub struct Ledger {
    memory: MemoryId,
    share: Share,
    /// By the segment's number.
    entries: HashMap<usize, Entry>,
    has_refused: bool,
}

impl Ledger {
    /// Reserves all of these segments, or none. Returns whether the share had room.
    pub fn try_reserve(&mut self, numbers: &[usize]) -> bool {
        let uncounted = numbers.iter().filter(|number| !self.entries.contains_key(number));
        let bytes = uncounted.map(|&number| segment_bytes(number, self.memory.bytes)).sum();
        if !self.share.try_take(bytes) {
            self.has_refused = true;
            return false;
        }
        for &number in numbers {
            self.entries.entry(number).or_default().reservations += 1;
        }
        true
    }

    /// Ends a reservation, and charges those of its segments that the request has reached.
    pub fn settle(&mut self, reserved: &[usize], reached: &Range<usize>) {
        for number in reserved {
            let entry = self.entries.get_mut(number).expect("the segment is reserved");
            entry.reservations -= 1;
            entry.is_charged |= reached.contains(number);
            if entry.reservations == 0 && !entry.is_charged {
                self.entries.remove(number);
                self.share.give_back(segment_bytes(*number, self.memory.bytes));
            }
        }
    }
}

struct Parked {
    ledger: Ledger,
    since: Instant,
}

/// Opens and closes the ledgers of one socket.
///
/// `kantele-client` answers a decline by taking its memory back and handing it over anew. That must not wipe out its
/// count, since the kernel's charge stays. So a ledger that has refused a request is *parked* for a while when its
/// grant ends, and the next grant of the same memory goes on with it.
pub struct Ledgers {
    budget: Arc<Budget>,
    /// Oldest first.
    parked: Mutex<VecDeque<Parked>>,
}

impl Ledgers {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            budget: Budget::new(bytes_max),
            parked: Mutex::default(),
        }
    }

    pub fn bytes_max(&self) -> usize {
        self.budget.bytes_max()
    }

    pub fn open(&self, memory: MemoryId) -> Ledger {
        let mut parked = self.parked.lock().unwrap();
        let place = parked.iter().position(|own| own.ledger.memory == memory);
        match place.and_then(|place| parked.remove(place)) {
            Some(own) => own.ledger,
            None => Ledger {
                memory,
                share: Share::new(&self.budget),
                entries: HashMap::new(),
                has_refused: false,
            },
        }
    }

    pub fn close(&self, ledger: Ledger, now: Instant) {
        if !ledger.has_refused || ledger.share.held_bytes() == 0 {
            return;
        }
        let mut parked = self.parked.lock().unwrap();
        if parked.len() == PARKED_MAX {
            parked.pop_front();
        }
        parked.push_back(Parked { ledger, since: now });
    }

    /// Gives back what is held for memory that has not been handed over again in time.
    pub fn expire(&self, now: Instant) {
        let mut parked = self.parked.lock().unwrap();
        while parked.front().is_some_and(|own| now > own.since + PARKING_TIME) {
            parked.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::segments::SEGMENT_BYTES;

    /// One client gets three segments of these.
    fn ledgers() -> Ledgers {
        Ledgers::new(4 * SEGMENT_BYTES)
    }

    fn memory(inode: u64) -> MemoryId {
        MemoryId {
            device: 1,
            inode,
            bytes: 8 * SEGMENT_BYTES,
        }
    }

    fn held_segments(ledger: &Ledger) -> usize {
        ledger.share.held_bytes() / SEGMENT_BYTES
    }

    #[test]
    fn segments_are_reserved_together_and_counted_once() {
        let mut ledger = ledgers().open(memory(1));
        assert!(!ledger.try_reserve(&[0, 1, 2, 3]));
        assert!(ledger.try_reserve(&[0]));
        assert!(ledger.try_reserve(&[0, 1]));
        assert!(ledger.try_reserve(&[2]));
        assert!(!ledger.try_reserve(&[3]));
    }

    #[test]
    fn a_segment_comes_back_unless_a_request_has_reached_it_or_still_may() {
        let mut ledger = ledgers().open(memory(1));
        assert!(ledger.try_reserve(&[0, 1, 2]));
        assert!(ledger.try_reserve(&[0, 1]));
        ledger.settle(&[0, 1, 2], &(0..1));
        assert_eq!(held_segments(&ledger), 2);
        ledger.settle(&[0, 1], &(0..0));
        assert_eq!(held_segments(&ledger), 1);
    }

    #[test]
    fn the_count_of_a_refused_client_outlasts_its_grant_for_a_while() {
        let ledgers = ledgers();
        let now = Instant::now();
        let mut ledger = ledgers.open(memory(1));
        assert!(ledger.try_reserve(&[0, 1, 2]));
        ledger.settle(&[0, 1, 2], &(0..3));
        assert!(!ledger.try_reserve(&[3]));
        ledgers.close(ledger, now);

        let mut ledger = ledgers.open(memory(1));
        assert!(!ledger.try_reserve(&[3]));
        ledgers.close(ledger, now);

        let mut other = ledgers.open(memory(2));
        ledgers.expire(now + PARKING_TIME / 2);
        assert!(!other.try_reserve(&[0, 1]));
        ledgers.expire(now + PARKING_TIME * 2);
        assert!(other.try_reserve(&[0, 1]));
    }
}
