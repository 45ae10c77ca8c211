//! The workers that both subsystems share. They start with the first subsystem and stop with the last.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use kantele_runtime::{Remote, reserve_helper_cpus, sleep};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::Launch;
use crate::spdk::{AppThread, Bdev};

pub struct Settings {
    pub gusli_cores: Option<Vec<u32>>,
    pub s3_cores: Option<Vec<u32>>,
    busy_poll: bool,
    /// Before SPDK pinned the main thread.
    allowed_cpus: CpuSet,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();
static MAIN: OnceLock<Remote> = OnceLock::new();

thread_local! {
    static USERS: Cell<usize> = const { Cell::new(0) };
    /// On the cores other than the main one.
    static OTHERS: RefCell<Vec<(u32, Remote)>> = const { RefCell::new(Vec::new()) };
}

pub fn configure(launch: &Launch) -> anyhow::Result<()> {
    let (gusli_cores, s3_cores, allowed_cpus) = (
        launch.gusli_cores.clone(),
        launch.s3_cores.clone(),
        sched_getaffinity(None)?,
    );
    SETTINGS
        .set(Settings {
            gusli_cores,
            s3_cores,
            busy_poll: launch.busy_poll,
            allowed_cpus,
        })
        .ok()
        .context("a process runs one target")
}

fn settings() -> &'static Settings {
    SETTINGS.get().expect("it is configured before SPDK starts")
}

pub fn main_worker() -> Option<&'static Remote> {
    MAIN.get()
}

/// With their cores.
pub fn all(app: AppThread) -> Vec<(u32, Remote)> {
    OTHERS.with_borrow(|others| {
        std::iter::once((app.cores()[0], Remote::current()))
            .chain(others.iter().cloned())
            .collect()
    })
}

/// After this, tasks can be spawned.
pub fn acquire(app: AppThread) -> anyhow::Result<()> {
    if USERS.get() == 0 {
        let mut spare = settings().allowed_cpus;
        app.cores().into_iter().for_each(|core| spare.unset(core as usize));
        reserve_helper_cpus(if spare.count() > 0 {
            spare
        } else {
            settings().allowed_cpus
        });
        let main = app
            .start_main_worker(settings().busy_poll)
            .context("cannot start the main reactor's worker")?;
        MAIN.get_or_init(|| main);
    }
    USERS.set(USERS.get() + 1);
    Ok(())
}

pub async fn on_cores(
    app: AppThread,
    chosen: fn(&Settings) -> Option<&[u32]>,
    name: &CStr,
) -> anyhow::Result<Vec<Remote>> {
    let (reactors, mut workers) = (app.cores(), Vec::new());
    for &core in chosen(settings()).unwrap_or(&reactors) {
        anyhow::ensure!(
            reactors.contains(&core),
            "--{}-cpumask names core {core}, which -m gives no reactor",
            name.to_string_lossy()
        );
        let running = OTHERS.with_borrow(|others| {
            others
                .iter()
                .find(|(own, _)| *own == core)
                .map(|(_, worker)| worker.clone())
        });
        workers.push(match running {
            Some(worker) => worker,
            None if core == reactors[0] => Remote::current(),
            None => {
                let worker = app
                    .start_worker(core, settings().busy_poll)
                    .await
                    .with_context(|| format!("cannot start a worker on core {core}"))?;
                OTHERS.with_borrow_mut(|others| others.push((core, worker.clone())));
                worker
            }
        });
    }
    Ok(workers)
}

pub async fn release(app: AppThread, done: impl FnOnce() + 'static) {
    USERS.set(USERS.get() - 1);
    if USERS.get() > 0 {
        return done();
    }
    // Bdevs are closed by messages to this worker, and the last I/O on each may still be on its way.
    while Bdev::any_open(app) {
        sleep(Duration::from_millis(1)).await;
    }
    for (_, worker) in OTHERS.take() {
        app.stop_worker(&worker).await;
    }
    app.stop_main_worker(done);
}
