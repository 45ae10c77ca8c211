//! How the process ends: with status 0, or with status 1 and one line that gives the first reason.
//!
//! Invariants:
//! - Only one thread prints that line, and nothing of ours runs after it.

use std::process::ExitCode;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::anyhow;

use crate::{logging, process, rpc_socket};

/// The first reason for which the target could not start or stop.
static FAILURE: Mutex<Option<anyhow::Error>> = Mutex::new(None);
static STOP_TIMEOUT: OnceLock<Duration> = OnceLock::new();

/// Sets how long a stop may take. Call this before SPDK starts.
pub fn set_stop_timeout(timeout: Duration) {
    STOP_TIMEOUT.get_or_init(|| timeout);
}

/// Ends the process if the stop that begins now takes too long.
///
/// Giving up loses nothing: whatever has been acknowledged is already durable.
pub fn start_stop_timer() {
    let timeout = *STOP_TIMEOUT.get().expect("it is set before SPDK starts");
    let give_up = move || {
        std::thread::sleep(timeout);
        fail_now(anyhow!(
            "gave up stopping after {timeout:?}; most often a bdev does not complete its I/O"
        ))
    };
    // Without the thread, the stop only has no limit.
    let _ = std::thread::Builder::new().name("stop-timeout".into()).spawn(give_up);
}

/// Makes the process fail when it ends. Only the first reason is kept, since later ones tend to follow from it.
pub fn note_failure(error: anyhow::Error) {
    FAILURE.lock().unwrap().get_or_insert(error);
}

/// Ends the process at once, and gives this reason unless an earlier one has been noted.
pub fn fail_now(error: anyhow::Error) -> ! {
    // The lock stays held, so that only one thread has the last word.
    let mut failure = FAILURE.lock().unwrap();
    exit_with(failure.get_or_insert(error))
}

/// Ends the run. It returns only if no failure has been noted.
pub fn finish() -> ExitCode {
    let failure = FAILURE.lock().unwrap();
    if let Some(reason) = &*failure {
        exit_with(reason);
    }
    rpc_socket::remove_private();
    ExitCode::SUCCESS
}

fn exit_with(reason: &anyhow::Error) -> ! {
    rpc_socket::remove_private();
    logging::to_stderr(&format!("kantele: {reason:#}\n"));
    process::exit_now(1)
}
