//! The chore that aborts the multipart uploads to which nothing has been added for the expiry time.
//!
//! It runs on the thread that commits, so it works in slices. Each slice takes a new snapshot and lets it go, because a
//! snapshot pins everything that it holds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::{Device, sleep, yield_now};
use kantele_store::{Bucket, Snapshot, Store, Upload};

use super::steady_clock::SteadyClock;
use crate::state::GatewayState;

/// How often the chore wakes: so often that a shorter expiry takes effect at once, and no step of the clock is missed.
const TICK: Duration = Duration::from_secs(1);
/// The time between two sweeps of the store, unless the expiry time is shorter.
const SWEEP_INTERVAL_MAX: Duration = Duration::from_secs(60);
/// How many parts one slice looks at.
const PARTS_PER_SLICE: usize = 64;

/// Runs until it is dropped.
pub async fn expire_uploads<D: Device>(state: Arc<GatewayState<D>>, store: Store<D>, clock: SteadyClock) {
    let mut last_sweep = Instant::now();
    loop {
        let expiry = Duration::from_secs(state.settings().options.upload_expiry_seconds.into());
        // The clock is asked on every tick, since that is how it learns of steps.
        let cutoff_ms = clock.cutoff_ms(expiry);
        if last_sweep.elapsed() >= expiry.min(SWEEP_INTERVAL_MAX) {
            last_sweep = Instant::now();
            sweep_store(&store, cutoff_ms).await;
        }
        sleep(TICK).await;
    }
}

/// Aborts the uploads that have been idle since before `cutoff_ms`.
async fn sweep_store<D: Device>(store: &Store<D>, cutoff_ms: u64) {
    let first_bucket_from = |name: &str| store.snapshot().buckets(name).next();
    let mut from = String::new();
    while let Some(bucket) = first_bucket_from(&from) {
        sweep_bucket(store, &bucket, cutoff_ms).await;
        // The lowest name that sorts after this bucket's.
        from = format!("{}\0", bucket.name());
        yield_now().await;
    }
}

async fn sweep_bucket<D: Device>(store: &Store<D>, bucket: &Bucket, cutoff_ms: u64) {
    let first_upload_from = |position: &[u8]| store.snapshot().uploads(bucket, position).next();
    let mut from = Vec::new();
    while let Some(upload) = first_upload_from(&from) {
        if is_abandoned(store, &upload, cutoff_ms).await {
            abort(store, bucket, &upload).await;
        }
        from = Snapshot::upload_position(upload.key(), upload.id() + 1);
        yield_now().await;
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
