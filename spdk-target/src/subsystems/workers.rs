//! The workers that the subsystems share. They start with the first subsystem that needs them, and stop with the last.
//!
//! Invariants:
//! - The main worker runs while any subsystem has acquired the workers.
//! - A core has at most one worker.
//! - No worker stops while a bdev is open.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, bail};
use kantele_runtime::{Helper, Remote, reserve_helper_cpus, sleep};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::launch::Launch;
use crate::spdk::{AppThread, Bdev};

/// What the command line says of the workers.
pub struct Settings {
    pub gusli_cores: Option<Vec<u32>>,
    pub s3_cores: Option<Vec<u32>>,
    busy_poll: bool,
    trim_heap_for_ever: fn(),
    /// The cores that the process could use before SPDK pinned the main thread.
    allowed_cpus: CpuSet,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();
static MAIN: OnceLock<Remote> = OnceLock::new();

thread_local! {
    /// The number of subsystems that have acquired the workers.
    static USERS: Cell<usize> = const { Cell::new(0) };
    /// The workers other than the main one, by core.
    static OTHERS: RefCell<BTreeMap<u32, Remote>> = const { RefCell::new(BTreeMap::new()) };
}

/// Keeps the settings. Call this before SPDK starts.
pub fn configure(launch: &Launch) -> anyhow::Result<()> {
    let settings = Settings {
        gusli_cores: launch.gusli_cores.clone(),
        s3_cores: launch.s3_cores.clone(),
        busy_poll: launch.busy_poll,
        trim_heap_for_ever: launch.trim_heap_for_ever,
        allowed_cpus: sched_getaffinity(None)?,
    };
    if SETTINGS.set(settings).is_err() {
        bail!("a process runs one target");
    }
    Ok(())
}

pub fn settings() -> &'static Settings {
    SETTINGS.get().expect("it is configured before SPDK starts")
}

/// Whether the main worker has been started. Any thread may ask.
pub fn has_main_worker() -> bool {
    MAIN.get().is_some()
}

/// Runs a function on the main worker, from any thread. It never runs unless that worker is running.
pub fn call_on_main_worker(call: impl FnOnce(AppThread) + Send + 'static) {
    if let Some(main) = MAIN.get() {
        main.call(|| call(AppThread::of_main_worker().expect("this is the main worker")));
    }
}

/// Every worker, by its core.
pub fn all(app: AppThread) -> BTreeMap<u32, Remote> {
    let mut workers = OTHERS.with_borrow(BTreeMap::clone);
    workers.insert(app.main_core(), Remote::current());
    workers
}

/// Counts a subsystem as a user, and starts the main worker for the first. After this, tasks can be spawned.
pub fn acquire(app: AppThread) -> anyhow::Result<()> {
    if USERS.get() == 0 {
        reserve_helper_cpus(helper_cpus(app));
        let trimmer = Helper::new("trimmer").context("cannot start the thread that trims the heap")?;
        trimmer.detach(settings().trim_heap_for_ever);
        let main = app
            .start_main_worker(settings().busy_poll)
            .context("cannot start the main reactor's worker")?;
        MAIN.get_or_init(|| main);
    }
    USERS.set(USERS.get() + 1);
    Ok(())
}

/// The allowed cores that have no reactor, or all allowed cores if each has one.
fn helper_cpus(app: AppThread) -> CpuSet {
    let allowed = settings().allowed_cpus;
    let mut spare = allowed;
    for core in app.cores() {
        spare.unset(core as usize);
    }
    if spare.count() > 0 { spare } else { allowed }
}

/// The workers on the cores that a subsystem has chosen, or on all reactors. It starts those that are not running yet.
pub async fn on_cores(app: AppThread, chosen: Option<&[u32]>, subsystem: &CStr) -> anyhow::Result<Vec<Remote>> {
    let reactors = app.cores();
    let mut workers = Vec::new();
    for &core in chosen.unwrap_or(&reactors) {
        if !reactors.contains(&core) {
            let subsystem = subsystem.to_string_lossy();
            bail!("--{subsystem}-cpumask names core {core}, which -m gives no reactor");
        }
        workers.push(on_core(app, core).await?);
    }
    Ok(workers)
}

async fn on_core(app: AppThread, core: u32) -> anyhow::Result<Remote> {
    if let Some(running) = all(app).remove(&core) {
        return Ok(running);
    }
    let worker = app
        .start_worker(core, settings().busy_poll)
        .await
        .with_context(|| format!("cannot start a worker on core {core}"))?;
    let previous = OTHERS.with_borrow_mut(|others| others.insert(core, worker.clone()));
    assert!(previous.is_none(), "subsystems start one at a time");
    Ok(worker)
}

/// Undoes one [`acquire`], and then calls `done`. For the last user, it stops every worker before that.
pub async fn release(app: AppThread, done: impl FnOnce() + 'static) {
    assert!(USERS.get() > 0);
    USERS.set(USERS.get() - 1);
    if USERS.get() > 0 {
        return done();
    }
    // Bdevs are closed by messages to this worker, and the last I/O on each may still be on its way.
    while Bdev::any_open(app) {
        sleep(Duration::from_millis(1)).await;
    }
    for worker in OTHERS.take().values() {
        app.stop_worker(worker).await;
    }
    app.stop_main_worker(done);
}
