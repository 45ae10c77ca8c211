//! Aborting the multipart uploads to which nothing has been added for the expiry time.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::{Device, sleep, yield_now};
use kantele_store::{Snapshot, Store};

use crate::context::Shared;

const SWEEP_INTERVAL_MAX: Duration = Duration::from_secs(60);
/// What the clock did before the start is unknown, so uploads get this long, or the expiry time, to show life.
const GRACE_AFTER_START: Duration = Duration::from_secs(24 * 3600);
/// The two clocks are read a moment apart, and NTP nudges the wall clock.
const STEP_MIN_MS: i64 = 100;
const STEPS_MAX: usize = 1024;

/// The wall clock, which uploads are stamped with, without the steps that would make them look older than they are.
#[derive(Default)]
struct Steps {
    /// When the wall clock was last seen how far ahead of the uptime, the lowest lead first.
    leads: VecDeque<(Duration, i64)>,
}

impl Steps {
    /// Whatever was stamped before the result is at least `age` old.
    fn cutoff_ms(&mut self, uptime: Duration, wall_ms: u64, age: Duration) -> u64 {
        let ms = |span: Duration| i64::try_from(span.as_millis()).unwrap_or(i64::MAX);
        let mut lead = wall_ms.cast_signed() - ms(uptime);
        while let Some(&(_, last)) = self.leads.back() {
            if last + STEP_MIN_MS <= lead && self.leads.len() < STEPS_MAX {
                break;
            }
            lead = lead.min(last);
            self.leads.pop_back();
        }
        self.leads.push_back((uptime, lead));
        self.leads
            .retain(|(seen, _)| *seen + age + SWEEP_INTERVAL_MAX.min(age) >= uptime);
        if uptime < age.min(GRACE_AFTER_START) {
            return 0;
        }
        (self.leads[0].1 + ms(uptime) - ms(age)).try_into().unwrap_or(0)
    }
}

/// It outlasts mounts.
#[derive(Clone)]
pub struct SteadyClock {
    began: Instant,
    steps: Rc<RefCell<Steps>>,
}

impl SteadyClock {
    pub fn new() -> Self {
        Self {
            began: Instant::now(),
            steps: Rc::default(),
        }
    }

    fn cutoff_ms(&self, age: Duration) -> u64 {
        self.steps
            .borrow_mut()
            .cutoff_ms(self.began.elapsed(), crate::protocol::time::now_ms(), age)
    }
}

pub async fn expire_uploads<D: Device>(shared: Arc<Shared<D>>, store: Store<D>, clock: SteadyClock) {
    let mut last_sweep = Instant::now();
    loop {
        // Each second, so that a shorter expiry takes effect at once, and no step of the clock is missed.
        let expiry = Duration::from_secs(shared.settings().options.upload_expiry_seconds.into());
        let cutoff_ms = clock.cutoff_ms(expiry);
        if last_sweep.elapsed() >= expiry.min(SWEEP_INTERVAL_MAX) {
            last_sweep = Instant::now();
            abort_uploads_before(&store, cutoff_ms).await;
        }
        sleep(Duration::from_secs(1)).await;
    }
}

async fn abort_uploads_before<D: Device>(store: &Store<D>, cutoff_ms: u64) {
    let mut bucket_from = String::new();
    while let Some(bucket) = { store.snapshot().buckets(&bucket_from).next() } {
        let mut from = Vec::new();
        while let Some(upload) = { store.snapshot().uploads(&bucket, &from).next() } {
            from = Snapshot::upload_position(upload.key(), upload.id() + 1);
            let abandoned = upload.created_ms() < cutoff_ms
                && store
                    .snapshot()
                    .parts(&upload, 0)
                    .all(|part| part.modified_ms() < cutoff_ms);
            if abandoned && store.abort_upload(&upload).await.is_ok() {
                log::info!(
                    "the upload of {:?} to bucket {:?} has expired",
                    upload.key(),
                    bucket.name()
                );
            }
            yield_now().await;
        }
        bucket_from = format!("{}\0", bucket.name());
        yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR_MS: u64 = 3_600_000;
    const START_MS: u64 = 1_800_000_000_000;
    const EXPIRY_HOURS: u64 = 7 * 24;

    /// The first hour of uptime at which an upload that was stamped at `created_hour` has expired.
    fn hour_of_expiry(created_hour: u64, step_hours_at: impl Fn(u64) -> i64) -> u64 {
        let wall_ms =
            |hour: u64| (START_MS + hour * HOUR_MS).strict_add_signed(step_hours_at(hour) * HOUR_MS.cast_signed());
        let mut steps = Steps::default();
        let mut cutoff_ms = |hour| {
            steps.cutoff_ms(
                Duration::from_hours(hour),
                wall_ms(hour),
                Duration::from_hours(EXPIRY_HOURS),
            )
        };
        (0..)
            .find(|&hour| wall_ms(created_hour) < cutoff_ms(hour) && hour >= created_hour)
            .unwrap()
    }

    #[test]
    fn a_step_of_the_clock_expires_nothing_early_and_keeps_nothing_for_ever() {
        let on_time = 30 + EXPIRY_HOURS + 1;
        assert_eq!(hour_of_expiry(30, |_| 0), on_time);
        // Eight days ahead, just after the upload began.
        assert_eq!(hour_of_expiry(30, |hour| if hour > 30 { 8 * 24 } else { 0 }), on_time);
        // Fifty years ahead before it began, as at the first contact with a time server.
        assert_eq!(
            hour_of_expiry(30, |hour| if hour > 1 { 50 * 365 * 24 } else { 0 }),
            on_time
        );
        // A month behind for a moment.
        assert_eq!(
            hour_of_expiry(30, |hour| if hour == 30 { -30 * 24 } else { 0 }),
            on_time
        );
    }

    #[test]
    fn nothing_expires_just_after_a_start() {
        let expiry = Duration::from_hours(EXPIRY_HOURS);
        assert_eq!(
            Steps::default().cutoff_ms(Duration::from_hours(23), START_MS, expiry),
            0
        );
        let cutoff_ms = Steps::default().cutoff_ms(Duration::from_hours(24), START_MS, expiry);
        assert_eq!(cutoff_ms, START_MS - EXPIRY_HOURS * HOUR_MS);
    }
}
