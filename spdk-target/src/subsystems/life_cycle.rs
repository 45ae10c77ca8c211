//! Starting and stopping a front end as SPDK asks, and stopping the whole target.

use std::ffi::CStr;
use std::marker::PhantomData;

use kantele_runtime::spawn;
use serde_json::Value;

use super::front_end::FrontEnd;
use super::{calls, workers};
use crate::exit;
use crate::spdk::AppThread;
use crate::spdk::framework::{Application, FiniDone, InitDone, Subsystem};

/// Makes an SPDK subsystem of a front end.
pub struct AsSubsystem<F>(PhantomData<F>);

impl<F: FrontEnd> Subsystem for AsSubsystem<F> {
    const NAME: &CStr = F::NAME;

    fn init(app: AppThread, done: InitDone) {
        if let Err(error) = workers::acquire(app) {
            return fail_init(done, error);
        }
        spawn(async move {
            match start::<F>(app).await {
                Ok(()) => done.report_success(),
                Err(error) => fail_init(done, error),
            }
        })
        .detach();
    }

    fn fini(app: AppThread, done: FiniDone) {
        // Without the main worker, nothing has been started.
        if AppThread::of_main_worker().is_none() {
            return done.report();
        }
        spawn(async move {
            if let Some(front_end) = F::slot().take().await {
                front_end.stop().await;
            }
            workers::release(app, || done.report()).await;
        })
        .detach();
    }

    fn config(_: AppThread) -> Value {
        Value::Array(F::slot().saved_config())
    }
}

async fn start<F: FrontEnd>(app: AppThread) -> anyhow::Result<()> {
    let cores = F::cores(workers::settings());
    let workers = workers::on_cores(app, cores, F::NAME).await?;
    let front_end = F::start(app, workers)?;
    F::slot().fill(front_end).await;
    Ok(())
}

fn fail_init(done: InitDone, error: anyhow::Error) {
    exit::note_failure(error);
    done.report_failure();
}

/// Stops the target: it answers the calls that are pending, and then has SPDK stop every subsystem.
pub fn shut_down(app: AppThread) {
    if !calls::begin_stopping() {
        return;
    }
    exit::start_stop_timer();
    // Without the main worker, no call is pending.
    if AppThread::of_main_worker().is_none() {
        return app.stop();
    }
    spawn(async move {
        calls::drain().await;
        app.stop();
    })
    .detach();
}

/// The target, as SPDK's framework sees it.
pub struct Target;

impl Application for Target {
    fn on_shutdown(app: AppThread) {
        shut_down(app);
    }
}
