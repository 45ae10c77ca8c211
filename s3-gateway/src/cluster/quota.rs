//! One quota over several shards, without etcd.
//!
//! Each shard's store enforces a *ceiling* as its own quota for the bucket. A shard that needs more asks the others for
//! theirs, and takes a part of what is left. If too little is left, it has the others give up what they do not use.
//!
//! Invariants:
//! - The ceilings add up to no more than the quota. A shard says what it intends to take before it asks the others, so
//!   of two that ask at once, at least one counts the other's intent.
//! - A ceiling changes only during the share's turn, and an upload looks at it only then. So none drops under an upload.
//! - The intent of a request that is dropped stays until the next turn, since its commit may still land.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use kantele_runtime::{Device, sleep, timeout};
use kantele_store::limits::OBJECT_BYTES_MAX;
use kantele_store::{Bucket, Error as StoreError, SettingsFields, Store};

use super::calls::{Action, Call};
use super::peers::{Neighbours, side_by_side};
use super::records::{BucketRecord, ShardName};

/// A shard takes this fraction of an even share beyond its need, so that it asks only a few times in all.
const STEPS_TO_EVEN_SHARE: u64 = 4;
/// How often a shard asks. Its first try leaves the others their slack, and a later one may meet a rival's intent.
const TRIES: usize = 4;
const RIVAL_PAUSE_MS_MAX: u64 = 10;
const ANSWER_TIME_MAX: Duration = Duration::from_secs(1);

/// One shard's part in one bucket's quota.
#[derive(Default)]
pub struct Share {
    pub turn: async_lock::Mutex<()>,
    /// The ceiling that the shard is asking about, or 0.
    intent_bytes: AtomicU64,
    /// What the running requests are going to add.
    arriving_bytes: AtomicU64,
}

/// Counts bytes as arriving, for as long as it is kept.
pub struct Arrival {
    share: Arc<Share>,
    bytes: u64,
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.share.arriving_bytes.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}

/// A share, with the store that enforces it.
pub struct Holding<'a, D> {
    pub share: Arc<Share>,
    pub store: &'a Store<D>,
    pub bucket: &'a Bucket,
}

/// A store takes no quota of 0, so a ceiling of one byte stands for that.
pub fn as_quota(ceiling_bytes: u64) -> NonZeroU64 {
    NonZeroU64::new(ceiling_bytes).unwrap_or(NonZeroU64::MIN)
}

impl<D: Device> Holding<'_, D> {
    /// What the shard holds of the bucket, and what is on its way.
    pub fn needed_bytes(&self) -> u64 {
        // Bytes stop arriving only after they are in the store, so in this order none is missed.
        let arriving_bytes = self.share.arriving_bytes.load(Ordering::SeqCst);
        self.store.snapshot().usage(self.bucket).bytes + arriving_bytes
    }

    fn ceiling_bytes(&self) -> u64 {
        let snapshot = self.store.snapshot();
        match snapshot.settings(self.bucket).fields().quota_bytes {
            Some(ceiling) if ceiling > NonZeroU64::MIN => ceiling.get(),
            _ => snapshot.usage(self.bucket).bytes,
        }
    }

    async fn set_ceiling(&self, bytes: u64) -> Result<(), StoreError> {
        let old = self.store.snapshot().settings(self.bucket);
        let new = SettingsFields {
            quota_bytes: Some(as_quota(bytes)),
            ..old.fields()
        };
        self.store.configure_bucket(self.bucket, &old, new).await
    }

    /// Answers another shard: the most that this one may come to hold.
    pub async fn report(&self, gives_up_slack: bool) -> Result<u64, StoreError> {
        // A shard that is asking has no slack. To wait for its turn could be to wait for the very shard that asks here.
        if gives_up_slack && let Some(_turn) = self.share.turn.try_lock() {
            self.share.intent_bytes.store(0, Ordering::SeqCst);
            let needed_bytes = self.needed_bytes();
            if needed_bytes < self.ceiling_bytes() {
                self.set_ceiling(needed_bytes).await?;
            }
        }
        // An intent is withdrawn only after it has become the ceiling, so in this order neither is missed.
        let intent_bytes = self.share.intent_bytes.load(Ordering::SeqCst);
        let used_bytes = self.store.snapshot().usage(self.bucket).bytes;
        Ok(intent_bytes.max(self.ceiling_bytes()).max(used_bytes))
    }

    /// Raises the ceiling for so many more bytes, as far as the quota allows. The store refuses what is still too much.
    pub async fn make_room(
        &self,
        neighbours: Neighbours<'_>,
        shard: &str,
        record: &BucketRecord,
        bytes: u64,
    ) -> Result<Arrival, StoreError> {
        // A client may announce any length, and what can never fit must not empty the other shares.
        let can_fit = bytes <= record.quota_bytes.min(OBJECT_BYTES_MAX);
        let bytes = if can_fit { bytes } else { 0 };
        self.share.arriving_bytes.fetch_add(bytes, Ordering::SeqCst);
        let share = self.share.clone();
        let arrival = Arrival { share, bytes };

        for try_number in 0..TRIES {
            if try_number > 1 {
                sleep(Duration::from_millis(fastrand::u64(..=RIVAL_PAUSE_MS_MAX))).await;
            }
            let _turn = self.share.turn.lock().await;
            if bytes == 0 || self.needed_bytes() <= self.ceiling_bytes() {
                break;
            }
            // If the quota changes from here on, the ceiling is set anew after this turn.
            let catalog = neighbours.view.cluster.catalog();
            let Some(latest) = catalog.latest(record).filter(|latest| latest.shares_quota()) else {
                break;
            };
            let outcome = self.take_more(neighbours, shard, latest, try_number > 0).await;
            self.share.intent_bytes.store(0, Ordering::SeqCst);
            outcome?;
        }
        Ok(arrival)
    }

    async fn take_more(
        &self,
        neighbours: Neighbours<'_>,
        shard: &str,
        record: &BucketRecord,
        is_scarce: bool,
    ) -> Result<(), StoreError> {
        let even_share = record.quota_bytes / record.shards.len() as u64;
        let slack_bytes = if is_scarce { 0 } else { even_share / STEPS_TO_EVEN_SHARE };
        let intent_bytes = self.needed_bytes() + slack_bytes;
        self.share.intent_bytes.store(intent_bytes, Ordering::SeqCst);

        let gives_up_slack = is_scarce;
        let call = &Call::on(record, Action::Share { gives_up_slack });
        let others = record.shards.iter().filter(|other| other.text != shard);
        let ceiling_of =
            async |other: &ShardName| match timeout(ANSWER_TIME_MAX, neighbours.ask(&other.text, call)).await {
                Ok(Ok(ceiling_bytes)) => ceiling_bytes,
                // A shard that is down must not stop the writes to all others.
                _ => even_share,
            };
        let of_others: Vec<u64> = side_by_side(others, ceiling_of).collect().await;
        let left_bytes = of_others.into_iter().fold(record.quota_bytes, u64::saturating_sub);
        let granted_bytes = intent_bytes.min(left_bytes);
        if granted_bytes > self.ceiling_bytes() {
            self.set_ceiling(granted_bytes).await?;
        }
        Ok(())
    }
}
