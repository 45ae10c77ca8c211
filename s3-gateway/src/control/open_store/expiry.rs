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
