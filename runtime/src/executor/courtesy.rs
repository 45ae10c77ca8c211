//! Offering a core to other threads while an executor spins on it without work.
//!
//! The kernel puts a client or a helper on the core that a sleeping reactor has left free. Once the reactor is awake,
//! such a thread would wait for the whole spin.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// The core is offered after this long without work, and then as often.
const OFFER_INTERVAL: Duration = Duration::from_micros(10);
/// A thread that keeps the core for this long wants all of it. Each offer would then delay a request by a time slice.
const GREEDY_TIME: Duration = Duration::from_millis(1);
/// For how long no offer follows one that such a thread has taken.
const PAUSE_AFTER_GREED: Duration = Duration::from_millis(500);

pub struct Courtesy {
    next_offer: Cell<Instant>,
}

impl Courtesy {
    pub fn new(now: Instant) -> Self {
        Self {
            next_offer: Cell::new(now),
        }
    }

    /// Offers the core by `give_way`, if that is due. `give_way` returns for how long the core was away.
    #[inline]
    pub fn offer(&self, now: Instant, last_work: Instant, give_way: impl FnOnce() -> Duration) {
        if now < self.next_offer.get() || now - last_work < OFFER_INTERVAL {
            return;
        }
        let is_greedy = give_way() >= GREEDY_TIME;
        let pause = if is_greedy { PAUSE_AFTER_GREED } else { OFFER_INTERVAL };
        self.next_offer.set(now + pause);
    }
}

/// Lets any other thread that waits for this core run, and returns how long that took.
pub fn yield_core() -> Duration {
    let began = Instant::now();
    std::thread::yield_now();
    began.elapsed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_core_is_offered_while_there_is_no_work_but_seldom_to_a_greedy_thread() {
        let start = Instant::now();
        let courtesy = Courtesy::new(start);
        let is_offered = |now_us: u64, last_work_us: u64, away_us: u64| {
            let mut was_offered = false;
            let [now, last_work] = [now_us, last_work_us].map(|us| start + Duration::from_micros(us));
            courtesy.offer(now, last_work, || {
                was_offered = true;
                Duration::from_micros(away_us)
            });
            was_offered
        };
        assert!(!is_offered(100, 95, 0));
        assert!(is_offered(105, 95, 0));
        assert!(!is_offered(110, 95, 0));
        assert!(is_offered(115, 95, 3000));
        assert!(!is_offered(400_000, 95, 0));
        assert!(is_offered(600_000, 95, 0));
    }
}
