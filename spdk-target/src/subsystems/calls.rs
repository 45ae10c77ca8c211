//! Running the RPC methods of the front ends: each call is a task, which waits for its front end.
//!
//! Invariants:
//! - A call counts as pending from its admission until its reply has been sent.
//! - Once the target is stopping, no call is admitted.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::anyhow;
use kantele_runtime::{sleep, spawn};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::front_end::{self, FrontEnd};
use crate::spdk::rpc::Reply;

/// The parameters whose values stay out of error messages.
const SECRETS: [&str; 2] = ["secret_key", "cookie"];
/// The most calls that wait behind a slow one.
const PENDING_MAX: usize = 1024;

static IS_STOPPING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static PENDING: Cell<usize> = const { Cell::new(0) };
}

/// Whether the target has begun to stop. Any thread may ask.
pub fn is_stopping() -> bool {
    IS_STOPPING.load(Ordering::Acquire)
}

/// Refuses all further calls. Returns false if that had been done already.
pub fn begin_stopping() -> bool {
    !IS_STOPPING.swap(true, Ordering::AcqRel)
}

/// Returns when every call has been answered, which must be before SPDK's RPC server stops.
pub async fn drain() {
    assert!(is_stopping());
    while PENDING.get() > 0 {
        sleep(Duration::from_millis(1)).await;
    }
}

/// The parameters of a method that takes none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoParameters {}

/// Gives a front end the function `register_methods`, from a table with a row for each RPC method:
///
/// `"name" => |front_end, parameters: Type| body,`
///
/// A body may await, and gives an `anyhow::Result` of something that can be serialised.
macro_rules! methods {
    ($front_end:ty { $($name:literal => |$this:pat_param, $parameters:tt: $type:ty| $body:expr,)* }) => {
        impl $front_end {
            pub fn register_methods() {
                use $crate::spdk::{AppThread, rpc};
                use $crate::subsystems::calls::dispatch;
                $({
                    struct Handler;
                    impl rpc::Method for Handler {
                        const NAME: &str = $name;

                        fn call(_: AppThread, parameters: serde_json::Value, reply: rpc::Reply) {
                            dispatch(parameters, reply, async |$this: &mut $front_end, $parameters: $type| $body);
                        }
                    }
                    rpc::register::<Handler>();
                })*
            }
        }
    };
}
pub(super) use methods;

/// Admits a call, runs `method` once its front end is free, and sends the reply.
pub fn dispatch<F: FrontEnd, P: DeserializeOwned, R: Serialize>(
    parameters: Value,
    reply: Reply,
    method: impl AsyncFnOnce(&mut F, P) -> anyhow::Result<R> + 'static,
) {
    if is_stopping() || PENDING.get() >= PENDING_MAX {
        return reply.send_error("the target is stopping, or has too many calls waiting");
    }
    PENDING.set(PENDING.get() + 1);
    let run = async move |front_end: &mut F| {
        let parameters = parse(parameters)?;
        let result = method(front_end, parameters).await?;
        Ok(serde_json::to_value(result)?)
    };
    spawn(async move {
        match front_end::change(run).await {
            // SPDK's methods answer `true` where they have nothing to say.
            Ok(Value::Null) => reply.send_result(&Value::Bool(true)),
            Ok(result) => reply.send_result(&result),
            Err(error) => reply.send_error(&format!("{error:#}")),
        }
        PENDING.set(PENDING.get() - 1);
    })
    .detach();
}

fn parse<P: DeserializeOwned>(parameters: Value) -> anyhow::Result<P> {
    serde_path_to_error::deserialize(parameters).map_err(|error| {
        let path = error.path().to_string();
        let reason = error.inner().to_string();
        explain_bad_parameter(&path, &reason)
    })
}

/// Words serde's complaint for an operator. `path` is the parameter, or "." for the parameters as a whole.
fn explain_bad_parameter(path: &str, reason: &str) -> anyhow::Error {
    // These reasons name the parameter themselves, and quote no value.
    if path == "." || reason.starts_with("unknown field") {
        return anyhow!("{reason}");
    }
    if SECRETS.contains(&path) {
        return anyhow!("{path}: it must be a string");
    }
    if reason.starts_with("invalid socket address") {
        return anyhow!("{path}: it must be IP:PORT");
    }
    anyhow!("{path}: {reason}")
}
