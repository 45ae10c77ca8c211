//! Keeping a message that comes again and again from flooding the log.
//!
//! A *site* is a place in the code. A *message* is a site's text without its digits, so that numbers make no new one.
//!
//! Invariants:
//! - A site that is over its limit adds no messages, which bounds the tables.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

/// The limits are for each stretch of time of this length.
const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_MESSAGE_MAX: u32 = 20;
const LINES_PER_SITE_MAX: u32 = 500;

const _: () = assert!(
    LINES_PER_MESSAGE_MAX < LINES_PER_SITE_MAX,
    "one message must not silence its site"
);

/// The lines of the current window.
#[derive(Default)]
pub struct Repeats {
    window_began: Option<Instant>,
    /// The lines admitted, by the hash of their site.
    by_site: HashMap<u64, u32>,
    /// The lines admitted, by the hash of their message.
    by_message: HashMap<u64, u32>,
    left_out: u64,
}

impl Repeats {
    /// Begins a new window if it is time. Then it returns how many lines the last window left out, and otherwise zero.
    pub fn advance_to(&mut self, now: Instant) -> u64 {
        if self.window_began.is_some_and(|began| now - began < WINDOW) {
            return 0;
        }
        let left_out = self.left_out;
        *self = Self {
            window_began: Some(now),
            ..Self::default()
        };
        left_out
    }

    /// Counts a line, and returns whether it is within both limits.
    pub fn admits(&mut self, site: impl Hash, text: &str) -> bool {
        let mut hasher = DefaultHasher::new();
        site.hash(&mut hasher);
        let lines_of_site = self.by_site.entry(hasher.finish()).or_default();
        if *lines_of_site == LINES_PER_SITE_MAX {
            self.left_out += 1;
            return false;
        }

        for byte in text.bytes().filter(|byte| !byte.is_ascii_digit()) {
            hasher.write_u8(byte);
        }
        let lines_of_message = self.by_message.entry(hasher.finish()).or_default();
        if *lines_of_message == LINES_PER_MESSAGE_MAX {
            self.left_out += 1;
            return false;
        }

        *lines_of_site += 1;
        *lines_of_message += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_counted_and_hides_no_other_message() {
        let mut repeats = Repeats::default();
        let start = Instant::now();
        repeats.advance_to(start);
        let admitted = (0..1000).filter(|pid| repeats.admits(1, &format!("client {pid} was refused")));
        assert_eq!(admitted.count(), 20);
        assert!(repeats.admits(1, "the disk is on fire"));
        assert!(repeats.admits(2, "client 1 was refused"));

        assert_eq!(repeats.advance_to(start + WINDOW / 2), 0);
        assert_eq!(repeats.advance_to(start + WINDOW), 980);
        let varied = (0..1000).filter(|&length| repeats.admits(1, &"x".repeat(length)));
        assert_eq!(varied.count(), 500);
        assert_eq!(repeats.by_message.len(), 500);
    }
}
