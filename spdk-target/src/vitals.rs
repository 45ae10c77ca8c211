//! How each open bdev is doing. All handles and threads share that, and `/health` reads it without waiting for anyone.
//!
//! Invariants:
//! - A bdev has one [`Vitals`], for as long as anyone holds it. A [`Stall`] does, so a stall outlasts a close.
//! - A bdev is stalled exactly while a [`Stall`] of it lives.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use kantele_runtime::{IoError, sleep};

/// How often I/O in flight is checked against the deadline.
const TICK: Duration = Duration::from_millis(100);
/// The most that one tick adds to an operation's age, however long it really took.
const COUNTED_TICK_MAX: Duration = TICK.saturating_mul(2);
/// A bdev counts as sick for this long after an error.
const ERROR_SHOWN_FOR: Duration = Duration::from_secs(10);

static DEADLINE: OnceLock<Duration> = OnceLock::new();
static BY_NAME: Mutex<BTreeMap<String, Weak<Vitals>>> = Mutex::new(BTreeMap::new());

/// Sets how long a bdev may take for one operation. Call this before SPDK starts.
pub fn set_deadline(deadline: Duration) {
    assert!(deadline > COUNTED_TICK_MAX, "every operation would be overdue at once");
    DEADLINE.get_or_init(|| deadline);
}

/// How long a bdev may take for one operation.
pub fn deadline() -> Duration {
    *DEADLINE.get().expect("it is set before SPDK starts")
}

/// Waits for the next check, and returns the time to count. A pause of this process is not held against a bdev.
pub async fn tick() -> Duration {
    let began = Instant::now();
    sleep(TICK).await;
    began.elapsed().min(COUNTED_TICK_MAX)
}

/// Whether an operation of this age could be past the deadline at the next check.
pub fn is_overdue(age: Duration) -> bool {
    age + COUNTED_TICK_MAX >= deadline()
}

/// The health of one bdev.
pub struct Vitals {
    pub name: String,
    /// The number of live [`Stall`]s.
    stalls: AtomicUsize,
    errors: AtomicU64,
    last_error: Mutex<Option<NotedError>>,
}

struct NotedError {
    time: Instant,
    text: String,
}

/// Held for as long as a bdev has an operation that is past the deadline.
///
/// The bdev is given nothing new meanwhile, since a late write must not land on top of a newer one.
pub struct Stall(Arc<Vitals>);

impl Drop for Stall {
    fn drop(&mut self) {
        let stalls_before = self.0.stalls.fetch_sub(1, Ordering::AcqRel);
        assert!(stalls_before > 0);
        if stalls_before == 1 {
            log::warn!("bdev {:?} answers again", self.0.name);
        }
    }
}

impl Vitals {
    /// The vitals of the bdev with this name. They start out healthy if nobody holds them.
    pub fn of(name: &str) -> Arc<Self> {
        let mut by_name = BY_NAME.lock().unwrap();
        by_name.retain(|_, vitals| vitals.strong_count() > 0);
        if let Some(vitals) = by_name.get(name).and_then(Weak::upgrade) {
            return vitals;
        }
        let vitals = Arc::new(Self {
            name: name.into(),
            stalls: AtomicUsize::new(0),
            errors: AtomicU64::new(0),
            last_error: Mutex::new(None),
        });
        by_name.insert(name.into(), Arc::downgrade(&vitals));
        vitals
    }

    /// The vitals of every bdev that is open or stalled.
    pub fn all() -> Vec<Arc<Self>> {
        BY_NAME.lock().unwrap().values().filter_map(Weak::upgrade).collect()
    }

    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.stalls.load(Ordering::Acquire) > 0
    }

    /// Counts a missed deadline, and stalls the bdev until the result is dropped.
    pub fn stall(self: &Arc<Self>) -> Stall {
        self.errors.fetch_add(1, Ordering::Relaxed);
        let stalls_before = self.stalls.fetch_add(1, Ordering::AcqRel);
        if stalls_before == 0 {
            log::error!("{}; its requests fail until it does", self.describe_stall());
        }
        Stall(self.clone())
    }

    fn describe_stall(&self) -> String {
        format!("bdev {:?} does not answer within {:?}", self.name, deadline())
    }

    /// Counts and logs a failure. `action` is what could not be done, such as "read from".
    pub fn note_error(&self, action: &str, cause: IoError) {
        let text = format!("could not {action} bdev {:?}: {cause}", self.name);
        self.errors.fetch_add(1, Ordering::Relaxed);
        log::error!("{text}");
        let time = Instant::now();
        *self.last_error.lock().unwrap() = Some(NotedError { time, text });
    }

    /// The number of operations that have failed, and of deadlines that have been missed.
    pub fn errors(&self) -> u64 {
        self.errors.load(Ordering::Relaxed)
    }

    /// What is wrong with the bdev, if anything.
    pub fn complaint(&self) -> Option<String> {
        if self.is_stalled() {
            return Some(self.describe_stall());
        }
        match &*self.last_error.lock().unwrap() {
            Some(error) if error.time.elapsed() < ERROR_SHOWN_FOR => Some(error.text.clone()),
            _ => None,
        }
    }
}
