//! Our subsystems: their life cycle, and running their RPC methods one at a time.

mod gusli;
mod host;
mod metrics;
mod object_bdevs;
mod s3;
mod workers;

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use kantele_runtime::{Remote, sleep, spawn, timeout};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
pub use workers::main_worker;

use crate::spdk::AppThread;
use crate::spdk::framework::{self, Application, FiniDone, InitDone, Subsystem};
use crate::spdk::rpc::Reply;
use crate::{Launch, vitals};

/// Parameters whose values stay out of error messages.
const SECRETS: [&str; 2] = ["secret_key", "cookie"];
/// RPCs that wait behind a slow one.
const CALLS_PENDING_MAX: usize = 1024;
/// For those whose I/O has failed at the deadline to wind up.
const RELEASE_MARGIN: Duration = Duration::from_secs(2);

static STOPPING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Their replies must be sent before SPDK's RPC server stops.
    static CALLS_PENDING: Cell<usize> = const { Cell::new(0) };
}

/// A front end, as a subsystem runs it.
trait FrontEnd: Sized + 'static {
    const NAME: &CStr;

    fn state() -> Rc<State<Self>>;
    fn cores(launch: &workers::Settings) -> Option<&[u32]>;
    fn start(app: AppThread, workers: Vec<Remote>) -> anyhow::Result<Self>;
    fn config(&self) -> Vec<Value>;
    async fn stop(self);
}

struct State<F> {
    front_end: async_lock::Mutex<Option<F>>,
    /// As of the last finished call, because SPDK asks for it without waiting.
    config: RefCell<Vec<Value>>,
}

impl<F> Default for State<F> {
    fn default() -> Self {
        Self {
            front_end: async_lock::Mutex::new(None),
            config: RefCell::default(),
        }
    }
}

async fn with<F: FrontEnd, T>(change: impl AsyncFnOnce(&mut F) -> anyhow::Result<T>) -> anyhow::Result<T> {
    let state = F::state();
    let mut front_end = state.front_end.lock().await;
    let front_end = front_end.as_mut().context("the target is stopping")?;
    let result = change(front_end).await;
    state.config.replace(front_end.config());
    result
}

async fn inspect<F: FrontEnd, T>(look: impl AsyncFnOnce(&F) -> T) -> anyhow::Result<T> {
    Ok(look(
        F::state()
            .front_end
            .lock()
            .await
            .as_ref()
            .context("the target is stopping")?,
    )
    .await)
}

/// Waits for users of a bdev to let go, but not for much longer than its deadline. They still go when they can.
async fn within_deadline<T>(release: impl Future<Output = T>) -> anyhow::Result<T> {
    let outcome = timeout(vitals::deadline() + RELEASE_MARGIN, release).await;
    outcome.map_err(|_| anyhow!("it is on its way out, and waits for a bdev that does not answer"))
}

fn call_entry(method: &str, params: impl Serialize) -> Value {
    json!({"method": method, "params": params})
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoParameters {}

fn parse<P: DeserializeOwned>(parameters: Value) -> anyhow::Result<P> {
    serde_path_to_error::deserialize(parameters).map_err(|error| match error.path().to_string() {
        path if SECRETS.contains(&path.as_str()) && !error.inner().to_string().starts_with("unknown") => {
            anyhow!("{path}: it must be a string")
        }
        path if path == "." || error.inner().to_string().starts_with("unknown field") => anyhow!("{}", error.inner()),
        path if error.inner().to_string().starts_with("invalid socket address") => {
            anyhow!("{path}: it must be IP:PORT")
        }
        path => anyhow!("{path}: {}", error.inner()),
    })
}

fn dispatch<F: FrontEnd, P: DeserializeOwned, R: Serialize>(
    parameters: Value,
    reply: Reply,
    method: impl AsyncFnOnce(&mut F, P) -> anyhow::Result<R> + 'static,
) {
    if is_stopping() || CALLS_PENDING.get() >= CALLS_PENDING_MAX {
        return reply.send(Err("the target is stopping, or has too many calls waiting".into()));
    }
    CALLS_PENDING.set(CALLS_PENDING.get() + 1);
    spawn(async move {
        let result =
            with(async |front_end| Ok(serde_json::to_value(method(front_end, parse(parameters)?).await?)?)).await;
        // SPDK's methods answer `true` where they have nothing to say.
        reply.send(
            result
                .map(|value| if value.is_null() { true.into() } else { value })
                .map_err(|error| format!("{error:#}")),
        );
        CALLS_PENDING.set(CALLS_PENDING.get() - 1);
    })
    .detach();
}

/// Defines `register_methods` from a table of names and bodies. A body gives an `anyhow::Result`.
macro_rules! methods {
    ($front_end:ty { $($name:literal => |$this:pat_param, $parameters:tt: $type:ty| $body:expr,)* }) => {
        pub fn register_methods() {
            $({
                struct Handler;
                impl crate::spdk::rpc::Method for Handler {
                    const NAME: &str = $name;
                    fn call(_: crate::spdk::AppThread, parameters: serde_json::Value, reply: crate::spdk::rpc::Reply) {
                        super::dispatch(parameters, reply, async |$this: &mut $front_end, $parameters: $type| $body);
                    }
                }
                crate::spdk::rpc::register::<Handler>();
            })*
        }
    };
}
use methods;

struct AsSubsystem<F>(PhantomData<F>);

impl<F: FrontEnd> Subsystem for AsSubsystem<F> {
    const NAME: &CStr = F::NAME;

    fn init(app: AppThread, done: InitDone) {
        let report = |result: anyhow::Result<()>| done.report(result.map_err(crate::app::note_failure).is_ok());
        if let Err(error) = workers::acquire(app) {
            return report(Err(error));
        }
        let start = async move {
            let front_end = F::start(app, workers::on_cores(app, F::cores, F::NAME).await?)?;
            F::state().config.replace(front_end.config());
            *F::state().front_end.lock().await = Some(front_end);
            Ok(())
        };
        spawn(async move { report(start.await) }).detach();
    }

    fn fini(app: AppThread, done: FiniDone) {
        if AppThread::of_main_worker().is_none() {
            return done.report();
        }
        spawn(async move {
            let front_end = F::state().front_end.lock().await.take();
            if let Some(front_end) = front_end {
                front_end.stop().await;
            }
            workers::release(app, || done.report()).await;
        })
        .detach();
    }

    fn config(_: AppThread) -> Value {
        F::state().config.borrow().clone().into()
    }
}

pub fn register(launch: &Launch) -> anyhow::Result<()> {
    workers::configure(launch)?;
    framework::register::<AsSubsystem<gusli::Gusli>>();
    framework::register::<AsSubsystem<s3::S3>>();
    framework::register::<AsSubsystem<metrics::Metrics>>();
    // What serves bdevs comes after the store, whose objects can be bdevs.
    for (earlier, later) in [
        (c"bdev", s3::S3::NAME),
        (s3::S3::NAME, gusli::Gusli::NAME),
        (s3::S3::NAME, c"nvmf"),
        (gusli::Gusli::NAME, metrics::Metrics::NAME),
    ] {
        framework::order(earlier, later);
    }
    crate::spdk::object_bdev::register_module();
    crate::spdk::examine::install();
    gusli::register_methods();
    s3::register_methods();
    metrics::register_methods();
    Ok(())
}

pub fn is_stopping() -> bool {
    STOPPING.load(Ordering::Acquire)
}

pub fn shut_down(app: AppThread) {
    if STOPPING.swap(true, Ordering::AcqRel) {
        return;
    }
    crate::app::limit_stop();
    if AppThread::of_main_worker().is_none() {
        return app.stop();
    }
    spawn(async move {
        while CALLS_PENDING.get() > 0 {
            sleep(Duration::from_millis(1)).await;
        }
        app.stop();
    })
    .detach();
}

pub struct Target;

impl Application for Target {
    fn on_shutdown(app: AppThread) {
        shut_down(app);
    }
}
