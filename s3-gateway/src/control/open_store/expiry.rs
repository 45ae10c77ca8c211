//! The chore that applies lifecycle rules, and aborts the uploads to which nothing has been added for the expiry time.
//!
//! It runs on the thread that commits, so it works in slices. Each slice takes a new snapshot and lets it go, because a
//! snapshot pins everything that it holds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::{Device, sleep, yield_now};
use kantele_store::{Bucket, SettingsFields, Snapshot, Store, Upload};

use super::rule_sweep::{RuleSweep, is_on_hold};
use super::steady_clock::SteadyClock;
use crate::state::{GatewayState, Settings as GatewaySettings};

/// How often the chore wakes: so often that a shorter expiry takes effect at once.
const TICK: Duration = Duration::from_secs(1);
/// The rest between two sweeps of a small store, unless the expiry time or a rule's day is short.
const REST_MIN: Duration = Duration::from_secs(10);
/// The rest for each of a large store's objects, so that sweeps take a small share of the thread.
const REST_PER_OBJECT: Duration = Duration::from_micros(10);
/// How many parts one slice looks at.
const PARTS_PER_SLICE: usize = 64;

/// Runs until it is dropped.
pub async fn expire<D: Device>(state: Arc<GatewayState<D>>, store: Store<D>, clock: SteadyClock) {
    let mut last_sweep = Instant::now();
    let mut sweep_time = Duration::ZERO;
    loop {
        let settings = state.settings();
        let expiry = Duration::from_secs(settings.options.upload_expiry_seconds.into());
        let day = Duration::from_secs(settings.options.lifecycle_day_seconds.into());
        let usual_rest = REST_MIN.min(expiry).min(day / 4);
        let rest_for_size = REST_PER_OBJECT.mul_f64(store.status().objects as f64);
        if last_sweep.elapsed() >= usual_rest.max(rest_for_size).max(sweep_time) {
            let began = Instant::now();
            let sweep = Sweep {
                store: &store,
                clock: &clock,
                idle_cutoff_ms: clock.cutoff_ms(expiry),
                options: &settings,
            };
            sweep.run().await;
            sweep_time = began.elapsed();
            last_sweep = Instant::now();
        }
        sleep(TICK).await;
    }
}

/// One pass through all buckets.
struct Sweep<'a, D: Device> {
    store: &'a Store<D>,
    clock: &'a SteadyClock,
    /// The uploads that have been idle since before then are aborted.
    idle_cutoff_ms: u64,
    options: &'a GatewaySettings,
}

impl<D: Device> Sweep<'_, D> {
    async fn run(&self) {
        let first_bucket_from = |name: &str| self.store.snapshot().buckets(name).next();
        let mut from = String::new();
        while let Some(bucket) = first_bucket_from(&from) {
            self.remember_clock_jump(&bucket).await;
            let settings = self.store.snapshot().settings(&bucket);
            let rules = RuleSweep::new(&bucket, &settings, self.clock, self.options.lifecycle_day(&bucket)).await;
            self.abort_uploads(&bucket, &rules).await;
            let expired = rules.expire_objects(self.store).await;
            if expired > 0 {
                let name = bucket.name();
                log::info!("lifecycle rules have deleted {expired} of the objects of bucket {name:?}");
            }
            // The lowest name that sorts after this bucket's.
            from = format!("{}\0", bucket.name());
            yield_now().await;
        }
    }

    /// Stores with a bucket's rules that the clock has jumped, since the clock itself forgets that at a restart.
    async fn remember_clock_jump(&self, bucket: &Bucket) {
        let old = self.store.snapshot().settings(bucket);
        if old.fields().rules.is_empty() {
            return;
        }
        let doubts_clock = self.clock.is_far_ahead() || is_on_hold(old.fields(), self.clock);
        if doubts_clock == old.fields().doubts_clock {
            return;
        }
        let new = SettingsFields {
            doubts_clock,
            ..old.fields()
        };
        // After a failure, the next sweep tries again.
        if self.store.configure_bucket(bucket, &old, new).await.is_ok() && doubts_clock {
            log::warn!(
                "since the clock has jumped, the lifecycle rules of bucket {:?} rest for the first day after a start; \
                 to end that, correct the clock and put the rules again",
                bucket.name()
            );
        }
    }

    async fn abort_uploads(&self, bucket: &Bucket, rules: &RuleSweep<'_>) {
        let store = self.store;
        let first_upload_from = |position: &[u8]| store.snapshot().uploads(bucket, position).next();
        let mut from = Vec::new();
        while let Some(upload) = first_upload_from(&from) {
            if rules.aborts(store, &upload) || is_abandoned(store, &upload, self.idle_cutoff_ms).await {
                abort(store, bucket, &upload).await;
            }
            from = Snapshot::upload_position(upload.key(), upload.id() + 1);
            yield_now().await;
        }
    }
}

/// Whether the upload and all of its parts were stamped before `cutoff_ms`.
async fn is_abandoned<D: Device>(store: &Store<D>, upload: &Upload, cutoff_ms: u64) -> bool {
    if upload.created_ms() >= cutoff_ms {
        return false;
    }
    let mut next_number = 0;
    loop {
        let mut parts_seen = 0;
        for part in store.snapshot().parts(upload, next_number).take(PARTS_PER_SLICE) {
            if part.modified_ms() >= cutoff_ms {
                return false;
            }
            next_number = part.number().saturating_add(1);
            parts_seen += 1;
        }
        if parts_seen < PARTS_PER_SLICE {
            return true;
        }
        yield_now().await;
    }
}

/// A failure is harmless: either the upload has ended meanwhile, or the next sweep tries again.
async fn abort<D: Device>(store: &Store<D>, bucket: &Bucket, upload: &Upload) {
    if store.abort_upload(upload).await.is_ok() {
        log::info!(
            "the upload of {:?} to bucket {:?} has expired",
            upload.key(),
            bucket.name()
        );
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use kantele_runtime::{BufferPool, Executor, RamDisk, Region};
    use kantele_store::limits::CHUNK_BYTES;
    use kantele_store::{Description, Mode, Options};

    use super::*;

    const PARTS: u16 = 640;

    fn stamped(time_ms: u64) -> Description<'static> {
        Description {
            time_ms,
            attributes: &[],
        }
    }

    /// An upload from the time 0 with empty parts, each of which is stamped with its own number.
    async fn upload_with_parts(store: &Store<RamDisk>) -> Upload {
        let pool = BufferPool::new(Region::heap(4 * CHUNK_BYTES).unwrap(), CHUNK_BYTES);
        let local = store.local(pool).unwrap();
        let bucket = store.create_bucket("bucket", stamped(0)).await.unwrap();
        let upload = store.create_upload(&bucket, "key", stamped(0)).await.unwrap();
        for number in 1..=PARTS {
            let content = local.writer(0).await.unwrap().finish().await.unwrap();
            let description = stamped(number.into());
            store.put_part(&upload, number, description, content).await.unwrap();
        }
        upload
    }

    /// The result of a future that waits for nothing but its next turn, and the number of turns that it took.
    fn count_turns<T>(future: impl Future<Output = T>) -> (T, usize) {
        let mut future = pin!(future);
        let mut turns = 1;
        loop {
            match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(result) => return (result, turns),
                Poll::Pending => turns += 1,
            }
        }
    }

    #[test]
    fn every_part_counts_and_parts_are_looked_at_in_slices() {
        Executor::new().unwrap().block_on(async {
            let disk = RamDisk::new("disk", 4096, vec![0; 64 << 20]);
            let options = Options::new(Mode::CreateIfBlank, [1; 16]);
            let (store, owner) = Store::open(&[disk], options).await.unwrap();
            let committing = owner.spawn();
            let upload = upload_with_parts(&store).await;

            let last_part_ms = u64::from(PARTS);
            assert!(!is_abandoned(&store, &upload, last_part_ms).await);
            let (abandoned, turns) = count_turns(is_abandoned(&store, &upload, last_part_ms + 1));
            assert!(abandoned);
            assert!(turns >= usize::from(PARTS) / PARTS_PER_SLICE, "{turns} turns");

            store.close();
            committing.await;
        });
    }
}
