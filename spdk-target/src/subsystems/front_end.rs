//! What a front end is to its subsystem, and the one way to its state.
//!
//! Invariants:
//! - A front end lives on the main worker, and one task at a time has it, across all that task's awaits.
//! - A front end's saved config is the one after its last finished change.

use std::cell::RefCell;
use std::ffi::CStr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use kantele_runtime::{Remote, spawn, timeout};
use serde::Serialize;
use serde_json::{Value, json};

use super::workers::Settings;
use crate::spdk::AppThread;
use crate::vitals;

/// The time after a bdev's deadline in which those whose I/O has failed wind up.
const RELEASE_MARGIN: Duration = Duration::from_secs(2);

/// A server that a subsystem starts, changes by RPC, saves and stops.
pub trait FrontEnd: Sized + 'static {
    /// The name of the subsystem.
    const NAME: &CStr;

    /// The one slot of this type. Each type has to declare its own, since a `static` cannot be generic.
    fn slot() -> Rc<Slot<Self>>;
    /// The cores on which the front end wants a worker, or `None` for all reactors.
    fn cores(settings: &Settings) -> Option<&[u32]>;
    fn start(app: AppThread, workers: Vec<Remote>) -> anyhow::Result<Self>;
    /// The calls that would recreate the front end as it is. [`config_call`] makes each.
    fn config(&self) -> Vec<Value>;
    async fn stop(self);
}

/// Where a front end is kept, from its start to its stop.
pub struct Slot<F> {
    front_end: async_lock::Mutex<Option<F>>,
    /// A copy, because SPDK asks for the config without waiting for the lock.
    saved_config: RefCell<Vec<Value>>,
}

impl<F: FrontEnd> Slot<F> {
    pub fn empty() -> Rc<Self> {
        Rc::new(Self {
            front_end: async_lock::Mutex::new(None),
            saved_config: RefCell::default(),
        })
    }

    pub async fn fill(&self, front_end: F) {
        self.saved_config.replace(front_end.config());
        let previous = self.front_end.lock().await.replace(front_end);
        assert!(previous.is_none(), "a subsystem starts once");
    }

    /// Takes the front end out, after those who already wait for it. It gives `None` if the start had failed.
    pub async fn take(&self) -> Option<F> {
        self.front_end.lock().await.take()
    }

    pub fn saved_config(&self) -> Vec<Value> {
        self.saved_config.borrow().clone()
    }
}

/// Waits for a front end, and changes it.
pub async fn change<F: FrontEnd, T>(action: impl AsyncFnOnce(&mut F) -> anyhow::Result<T>) -> anyhow::Result<T> {
    let slot = F::slot();
    let mut guard = slot.front_end.lock().await;
    let front_end = guard.as_mut().context("the target is stopping")?;
    let result = action(front_end).await;
    slot.saved_config.replace(front_end.config());
    result
}

/// Changes a front end in a task of its own, for a callback that cannot wait. There is nobody to tell of a failure.
pub fn change_soon<F: FrontEnd>(action: impl AsyncFnOnce(&mut F) -> anyhow::Result<()> + 'static) {
    spawn(change(action)).detach();
}

/// Waits for a front end, and looks at it. It fails only if the front end has been stopped.
pub async fn inspect<F: FrontEnd, T>(look: impl AsyncFnOnce(&F) -> T) -> anyhow::Result<T> {
    let slot = F::slot();
    let guard = slot.front_end.lock().await;
    let front_end = guard.as_ref().context("the target is stopping")?;
    Ok(look(front_end).await)
}

/// Waits for the users of a bdev to let go, but not for much longer than its deadline. They still go when they can.
pub async fn within_deadline<T>(release: impl Future<Output = T>) -> anyhow::Result<T> {
    let outcome = timeout(vitals::deadline() + RELEASE_MARGIN, release).await;
    outcome.map_err(|_| anyhow!("it is on its way out, and waits for a bdev that does not answer"))
}

/// One entry of a saved config.
pub fn config_call(method: &str, params: impl Serialize) -> Value {
    json!({"method": method, "params": params})
}
