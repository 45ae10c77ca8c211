//! Deleting the objects of one bucket that its lifecycle rules have expired.
//!
//! Invariants:
//! - No snapshot is kept across an await, because a snapshot pins everything that it holds.
//! - An object goes only if neither it nor the bucket's settings have changed since they were looked at.

use std::time::Duration;

use kantele_runtime::{Device, yield_now};
use kantele_store::{Bucket, Change, Object, Settings, SettingsFields, Snapshot, Store, Upload};

use super::steady_clock::SteadyClock;
use crate::protocol::lifecycle::{self, Day, Expiry, Rule, Subject};
use crate::protocol::metadata::Metadata;

/// How often one slice tries a rule on an object.
const TRIALS_PER_SLICE: usize = 2048;
const OBJECTS_PER_SLICE: usize = 256;

/// A rule, and the time that is sure to have come for it, whatever the clock has done.
struct TimedRule<'a> {
    rule: Rule<'a>,
    expiry_now_ms: u64,
    abort_now_ms: u64,
}

/// Whether a bucket's rules rest, because the clock was seen to jump and may have been wrong since before the start.
pub fn is_on_hold(settings: SettingsFields<'_>, clock: &SteadyClock) -> bool {
    settings.doubts_clock && clock.is_in_grace()
}

pub struct RuleSweep<'a> {
    bucket: &'a Bucket,
    settings: &'a Settings,
    rules: Vec<TimedRule<'a>>,
    day: Day,
}

impl<'a> RuleSweep<'a> {
    pub async fn new(bucket: &'a Bucket, settings: &'a Settings, clock: &SteadyClock, day: Day) -> Self {
        // What is due at a midnight is up to a day older than its rule says.
        let now_for_days = |days: u32| clock.earliest_now_ms(Duration::from_millis(day.ms) * days.saturating_add(1));
        let mut rules = Vec::new();
        let fields = settings.fields();
        let active_rules = if is_on_hold(fields, clock) { &[] } else { fields.rules };
        for rule in lifecycle::decode(active_rules).flatten() {
            let expiry_now_ms = match rule.expiry {
                Some(Expiry::Days(days)) => now_for_days(days),
                _ => clock.earliest_now_ms(Duration::MAX),
            };
            rules.push(TimedRule {
                expiry_now_ms,
                abort_now_ms: rule.abort_days.map_or(0, now_for_days),
                rule,
            });
            if rules.len().is_multiple_of(OBJECTS_PER_SLICE) {
                yield_now().await;
            }
        }
        Self {
            bucket,
            settings,
            rules,
            day,
        }
    }

    /// Nothing is older than its bucket. A stamp that says so is from a clock that was behind.
    fn plausible(&self, stamp_ms: u64) -> u64 {
        stamp_ms.max(self.bucket.created_ms())
    }

    fn is_current(&self, snapshot: &Snapshot) -> bool {
        snapshot.settings(self.bucket).is_same_version(self.settings)
    }

    pub fn aborts<D: Device>(&self, store: &Store<D>, upload: &Upload) -> bool {
        self.is_current(&store.snapshot())
            && self.rules.iter().any(|timed| {
                let abort_ms = timed
                    .rule
                    .abort_ms(upload.key(), self.plausible(upload.created_ms()), self.day);
                abort_ms.is_some_and(|abort_ms| abort_ms <= timed.abort_now_ms)
            })
    }

    /// Deletes what is due, and returns how many objects that were.
    pub async fn expire_objects<D: Device>(&self, store: &Store<D>) -> u64 {
        let may_be_due = |timed: &&TimedRule<'_>| match timed.rule.expiry {
            Some(Expiry::Date(date_ms)) => timed.rule.is_enabled && date_ms <= timed.expiry_now_ms,
            _ => timed.rule.expires_objects(),
        };
        let prefix_of = |timed: &TimedRule<'a>| timed.rule.filter.prefix.unwrap_or_default();
        let mut rules: Vec<&TimedRule<'a>> = self.rules.iter().filter(may_be_due).collect();
        rules.sort_by_key(|timed| prefix_of(timed));

        // Each pass goes through one prefix, with all rules whose prefixes start with it.
        let mut expired = 0;
        let mut rest = &rules[..];
        while let Some(first) = rest.first() {
            let prefix = prefix_of(first);
            let (own, others) = rest.split_at(rest.partition_point(|timed| prefix_of(timed).starts_with(prefix)));
            expired += self.expire_within(store, prefix, own).await;
            rest = others;
        }
        expired
    }

    async fn expire_within<D: Device>(&self, store: &Store<D>, prefix: &str, rules: &[&TimedRule<'_>]) -> u64 {
        let objects_per_slice = (TRIALS_PER_SLICE / rules.len()).clamp(1, OBJECTS_PER_SLICE);
        let needs_tags = rules.iter().any(|timed| !timed.rule.filter.tags.is_empty());
        let mut expired = 0;
        let mut from = prefix.to_owned();
        loop {
            let snapshot = store.snapshot();
            let objects = snapshot.objects(self.bucket, from.as_bytes()).take(objects_per_slice);
            let mut last = None;
            let mut changes = Vec::new();
            for object in objects.take_while(|object| object.key().starts_with(prefix)) {
                if self.is_due(&object, rules, needs_tags) {
                    changes.push(Change::expire_object(&object, self.settings));
                }
                last = Some(object);
            }
            let are_rules_current = self.is_current(&snapshot);
            drop(snapshot);
            match last {
                // The lowest key that sorts after the last one.
                Some(last) if are_rules_current => from = format!("{}\0", last.key()),
                _ => return expired,
            }
            // A failure is harmless: either something has changed meanwhile, or the next sweep tries again.
            expired += store.commit(changes).await.iter().flatten().count() as u64;
            yield_now().await;
        }
    }

    fn is_due(&self, object: &Object, rules: &[&TimedRule<'_>], needs_tags: bool) -> bool {
        let mut tags = Vec::new();
        if needs_tags {
            tags = Metadata::decode_summary(object.attributes()).unwrap_or_default().tags;
        }
        let subject = Subject::of(object, &tags);
        rules.iter().any(|timed| {
            let expiry_ms = timed
                .rule
                .expiry_ms(&subject, self.plausible(object.modified_ms()), self.day);
            expiry_ms.is_some_and(|expiry_ms| expiry_ms <= timed.expiry_now_ms)
        })
    }
}
