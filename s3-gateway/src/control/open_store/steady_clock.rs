//! Telling how old a time stamp is, although the wall clock that made the stamp may have been stepped since.
//!
//! The uptime never steps. The wall clock's *lead* is how far it is ahead of the uptime, so the lead changes only when
//! the wall clock is stepped. A stamp could have been made under any recent lead. Assuming the lowest of them makes the
//! stamp look as young as it can be, so nothing expires early. Only leads as recent as the age in question count,
//! so nothing is kept for ever.
//!
//! Invariants:
//! - The sightings are in the order of their uptimes, and each has a higher lead than the sighting before it.
//! - There are at most [`SIGHTINGS_MAX`] of them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::protocol::time;

/// What the clock did before the start is unknown, so nothing counts as old until the uptime has reached this, or the
/// age in question if that is shorter.
const GRACE_AFTER_START: Duration = Duration::from_secs(24 * 3600);
/// A lead counts for this much longer than the age in question, or for twice that age if that is shorter.
const MEMORY_MARGIN: Duration = Duration::from_secs(60);
/// A smaller change of the lead is no step: the two clocks are read a moment apart, and NTP nudges the wall clock.
const STEP_MIN_MS: i64 = 100;
/// A step ahead of this size is logged.
const STEP_LOGGED_MS: i64 = 60_000;
/// A step ahead of this size is worth remembering beyond a restart.
const STEP_REMEMBERED_MS: u64 = 3_600_000;
const SIGHTINGS_MAX: usize = 1024;

/// A clock that must be asked often, since it learns of steps only then. Its clones share what it has learnt.
#[derive(Clone)]
pub struct SteadyClock {
    began: Instant,
    history: Rc<RefCell<LeadHistory>>,
}

impl SteadyClock {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            history: Rc::default(),
        }
    }

    /// A time on the wall clock such that whatever was stamped before it is at least `age` old.
    pub fn cutoff_ms(&self, age: Duration) -> u64 {
        let uptime = self.began.elapsed();
        self.history.borrow_mut().cutoff_ms(uptime, time::now_ms(), age)
    }

    /// The time now, less every step ahead that the wall clock has been seen to take within this span.
    pub fn earliest_now_ms(&self, span: Duration) -> u64 {
        let uptime = self.began.elapsed();
        self.history.borrow_mut().earliest_now_ms(uptime, time::now_ms(), span)
    }

    /// Whether the wall clock has stepped far ahead, and has not come back.
    pub fn is_far_ahead(&self) -> bool {
        self.earliest_now_ms(Duration::MAX) + STEP_REMEMBERED_MS < time::now_ms()
    }

    /// Whether a far step that someone remembers is from before the start, and there is still time to undo it.
    pub fn is_in_grace(&self) -> bool {
        self.began.elapsed() < GRACE_AFTER_START && !self.history.borrow().has_stepped_far
    }
}

/// The last time at which the wall clock was seen with a certain lead.
struct Sighting {
    uptime: Duration,
    lead_ms: i64,
}

#[derive(Default)]
struct LeadHistory {
    sightings: VecDeque<Sighting>,
    last_lead_ms: Option<i64>,
    has_stepped_far: bool,
}

impl LeadHistory {
    /// As [`SteadyClock::cutoff_ms`], for the moment at which the two clocks show `uptime` and `wall_ms`.
    fn cutoff_ms(&mut self, uptime: Duration, wall_ms: u64, age: Duration) -> u64 {
        let now_ms = self.earliest_now_ms(uptime, wall_ms, age);
        if uptime < age.min(GRACE_AFTER_START) {
            return 0;
        }
        now_ms.saturating_sub(to_ms(age).cast_unsigned())
    }

    /// As [`SteadyClock::earliest_now_ms`], for the moment at which the two clocks show `uptime` and `wall_ms`.
    fn earliest_now_ms(&mut self, uptime: Duration, wall_ms: u64, span: Duration) -> u64 {
        self.note(uptime, wall_ms.cast_signed() - to_ms(uptime));
        let since = uptime.saturating_sub(span.saturating_add(MEMORY_MARGIN.min(span)));
        let lowest = &self.sightings[self.sightings.partition_point(|sighting| sighting.uptime < since)];
        (to_ms(uptime) + lowest.lead_ms).try_into().unwrap_or(0)
    }

    /// Adds a sighting. It replaces the sightings whose lead is higher or about the same, and keeps the lowest lead of
    /// them all. When the history is full it also replaces the newest of the others, which errs towards keeping things.
    fn note(&mut self, uptime: Duration, mut lead_ms: i64) {
        let step_ms = lead_ms - self.last_lead_ms.replace(lead_ms).unwrap_or(lead_ms);
        self.has_stepped_far |= step_ms > STEP_REMEMBERED_MS.cast_signed();
        if step_ms >= STEP_LOGGED_MS {
            let seconds = step_ms / 1000;
            log::warn!(
                "the clock has jumped {seconds} s ahead; nothing expires early for it, and until a restart rules by date lag by as much"
            );
        }
        while let Some(newest) = self.sightings.back() {
            let has_stepped_ahead = lead_ms >= newest.lead_ms + STEP_MIN_MS;
            if has_stepped_ahead && self.sightings.len() < SIGHTINGS_MAX {
                break;
            }
            lead_ms = lead_ms.min(newest.lead_ms);
            self.sightings.pop_back();
        }
        self.sightings.push_back(Sighting { uptime, lead_ms });
        assert!(self.sightings.len() <= SIGHTINGS_MAX);
        debug_assert!(self.sightings.iter().is_sorted_by_key(|sighting| sighting.lead_ms));
    }
}

fn to_ms(span: Duration) -> i64 {
    span.as_millis().try_into().unwrap_or(i64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR_MS: u64 = 3_600_000;
    const START_MS: u64 = 1_800_000_000_000;
    const EXPIRY_HOURS: u64 = 7 * 24;
    const EXPIRY: Duration = Duration::from_hours(EXPIRY_HOURS);
    /// The uptime at which the tests' upload begins.
    const CREATED_HOUR: u64 = 30;

    /// The first hour of uptime at which the upload has expired, if at each hour the clock is wrong by `error_hours`.
    fn hour_of_expiry(error_hours: impl Fn(u64) -> i64) -> u64 {
        let wall_ms = |hour: u64| {
            let true_ms = START_MS + hour * HOUR_MS;
            true_ms.strict_add_signed(error_hours(hour) * HOUR_MS.cast_signed())
        };
        let mut history = LeadHistory::default();
        for hour in 0..10 * EXPIRY_HOURS {
            let cutoff_ms = history.cutoff_ms(Duration::from_hours(hour), wall_ms(hour), EXPIRY);
            if hour >= CREATED_HOUR && wall_ms(CREATED_HOUR) < cutoff_ms {
                return hour;
            }
        }
        panic!("the upload is kept for ever");
    }

    #[test]
    fn a_step_of_the_clock_expires_nothing_early_and_keeps_nothing_for_ever() {
        let on_time = CREATED_HOUR + EXPIRY_HOURS + 1;
        assert_eq!(hour_of_expiry(|_| 0), on_time);

        let eight_days_ahead_after_it_began = |hour| if hour > CREATED_HOUR { 8 * 24 } else { 0 };
        assert_eq!(hour_of_expiry(eight_days_ahead_after_it_began), on_time);

        // As at the first contact with a time server.
        let fifty_years_ahead_before_it_began = |hour| if hour > 1 { 50 * 365 * 24 } else { 0 };
        assert_eq!(hour_of_expiry(fifty_years_ahead_before_it_began), on_time);

        let a_month_behind_as_it_began = |hour| if hour == CREATED_HOUR { -30 * 24 } else { 0 };
        assert_eq!(hour_of_expiry(a_month_behind_as_it_began), on_time);
    }

    #[test]
    fn a_date_never_comes_by_a_step_and_a_short_span_does_not_make_the_clock_forget_one() {
        let mut history = LeadHistory::default();
        assert_eq!(
            history.earliest_now_ms(Duration::ZERO, START_MS, Duration::MAX),
            START_MS
        );
        let (uptime, true_ms) = (Duration::from_hours(1000), START_MS + 1000 * HOUR_MS);
        let wall_ms = true_ms + 500 * HOUR_MS;
        assert_eq!(history.earliest_now_ms(uptime, wall_ms, EXPIRY), wall_ms);
        assert_eq!(history.earliest_now_ms(uptime, wall_ms, Duration::MAX), true_ms);
    }

    #[test]
    fn nothing_expires_just_after_a_start() {
        let cutoff_ms_at = |hour| LeadHistory::default().cutoff_ms(Duration::from_hours(hour), START_MS, EXPIRY);
        assert_eq!(cutoff_ms_at(23), 0);
        assert_eq!(cutoff_ms_at(24), START_MS - EXPIRY_HOURS * HOUR_MS);
    }
}
