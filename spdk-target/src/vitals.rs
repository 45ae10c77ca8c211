//! How each open bdev is doing. All handles and threads share it, and `/health` reads it without waiting for anyone.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use kantele_runtime::{IoError, sleep};

/// How often I/O in flight is checked against the deadline.
const TICK: Duration = Duration::from_millis(100);
/// A bdev counts as sick for this long after an error.
const ERROR_SHOWN_FOR: Duration = Duration::from_secs(10);

static DEADLINE: OnceLock<Duration> = OnceLock::new();
static BY_NAME: Mutex<BTreeMap<String, Weak<Vitals>>> = Mutex::new(BTreeMap::new());

pub fn set_deadline(deadline: Duration) {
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
    began.elapsed().min(2 * TICK)
}

/// Whether an operation of this age would be past the deadline at the next check.
pub fn is_overdue(age: Duration) -> bool {
    age + 2 * TICK >= deadline()
}

pub struct Vitals {
    pub name: String,
    stalls: AtomicUsize,
    errors: AtomicU64,
    last_error: Mutex<Option<(Instant, String)>>,
}

/// Held for as long as a bdev has an operation that is past the deadline.
///
/// The bdev is given nothing new meanwhile, since a late write must not land on top of a newer one.
pub struct Stall(Arc<Vitals>);

impl Drop for Stall {
    fn drop(&mut self) {
        if self.0.stalls.fetch_sub(1, Ordering::AcqRel) == 1 {
            log::warn!("bdev {:?} answers again", self.0.name);
        }
    }
}

impl Vitals {
    pub fn of(name: &str) -> Arc<Self> {
        let mut by_name = BY_NAME.lock().unwrap();
        by_name.retain(|_, vitals| vitals.strong_count() > 0);
        by_name.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (stalls, errors, last_error) = Default::default();
            let vitals = Arc::new(Self {
                name: name.into(),
                stalls,
                errors,
                last_error,
            });
            by_name.insert(name.into(), Arc::downgrade(&vitals));
            vitals
        })
    }

    pub fn all() -> Vec<Arc<Self>> {
        BY_NAME.lock().unwrap().values().filter_map(Weak::upgrade).collect()
    }

    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.stalls.load(Ordering::Acquire) > 0
    }

    pub fn stall(self: &Arc<Self>) -> Stall {
        self.errors.fetch_add(1, Ordering::Relaxed);
        if self.stalls.fetch_add(1, Ordering::AcqRel) == 0 {
            log::error!("{}; its requests fail until it does", self.silence());
        }
        Stall(self.clone())
    }

    fn silence(&self) -> String {
        format!("bdev {:?} does not answer within {:?}", self.name, deadline())
    }

    pub fn note_error(&self, action: &str, cause: IoError) {
        let text = format!("could not {action} bdev {:?}: {cause}", self.name);
        self.errors.fetch_add(1, Ordering::Relaxed);
        log::error!("{text}");
        self.last_error.lock().unwrap().replace((Instant::now(), text));
    }

    pub fn errors(&self) -> u64 {
        self.errors.load(Ordering::Relaxed)
    }

    /// What is wrong with the bdev, if anything.
    pub fn complaint(&self) -> Option<String> {
        if self.is_stalled() {
            return Some(self.silence());
        }
        let (when, text) = self.last_error.lock().unwrap().clone()?;
        (when.elapsed() < ERROR_SHOWN_FOR).then_some(text)
    }
}
