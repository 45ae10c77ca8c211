//! Keeping a message that comes again and again from flooding the log.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_secs(10);
/// In one window: lines that differ only in their numbers, and all lines from one place in the code.
const REPEATS_MAX: u32 = 20;
const LINES_PER_SITE_MAX: u32 = 500;

#[derive(Default)]
pub struct Repeats {
    window_began: Option<Instant>,
    /// By the hash of a site, or of a site and a text.
    counts: HashMap<u64, u32>,
    left_out: u64,
}

impl Repeats {
    /// Begins a new window if it is time, and returns how many lines the last one left out.
    pub fn turn(&mut self, now: Instant) -> u64 {
        if self.window_began.is_some_and(|began| now - began < WINDOW) {
            return 0;
        }
        std::mem::replace(
            self,
            Self {
                window_began: Some(now),
                ..Self::default()
            },
        )
        .left_out
    }

    fn count(&mut self, hasher: &DefaultHasher) -> u32 {
        let count = self.counts.entry(hasher.finish()).or_default();
        *count = count.saturating_add(1);
        *count
    }

    pub fn admits(&mut self, site: impl Hash, text: &str) -> bool {
        let mut of_site = DefaultHasher::new();
        site.hash(&mut of_site);
        let mut of_text = of_site.clone();
        text.bytes()
            .filter(|byte| !byte.is_ascii_digit())
            .for_each(|byte| of_text.write_u8(byte));
        // A site that is over its limit adds no entries, which bounds the table.
        let has_room = self
            .counts
            .get(&of_site.finish())
            .is_none_or(|&lines| lines < LINES_PER_SITE_MAX);
        let is_admitted = has_room && self.count(&of_text) <= REPEATS_MAX;
        if is_admitted {
            self.count(&of_site);
        } else {
            self.left_out += 1;
        }
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_counted_and_hides_no_other_message() {
        let (mut repeats, start) = (Repeats::default(), Instant::now());
        repeats.turn(start);
        let admitted = (0..1000)
            .filter(|pid| repeats.admits(1, &format!("client {pid} was refused")))
            .count();
        assert_eq!(admitted, REPEATS_MAX as usize);
        assert!(repeats.admits(1, "the disk is on fire") && repeats.admits(2, "client 1 was refused"));

        assert_eq!(repeats.turn(start + WINDOW / 2), 0);
        assert_eq!(repeats.turn(start + WINDOW), 980);
        let varied = (0..1000)
            .filter(|&length| repeats.admits(1, &"x".repeat(length)))
            .count();
        assert_eq!(varied, LINES_PER_SITE_MAX as usize);
    }
}
