//! Ctrl-C and SIGTERM. The calls that are running are cancelled, so that each aborts its upload or removes its file.

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use kantele_client::s3::Cancellation;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// After this, the process ends although something has not let go.
const WIND_UP_TIME_MAX: Duration = Duration::from_secs(3);

pub static CANCELLATION: LazyLock<Cancellation> = LazyLock::new(Cancellation::default);
static RECEIVED: OnceLock<i32> = OnceLock::new();

/// Runs `work`. If a signal comes meanwhile, the process then ends by that signal, as a shell expects.
pub fn with_clean_up<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    std::thread::spawn(move || {
        let signal = signals.forever().next()?;
        RECEIVED.set(signal).ok()?;
        CANCELLATION.cancel();
        std::thread::sleep(WIND_UP_TIME_MAX);
        emulate_default_handler(signal).ok()
    });
    let outcome = CANCELLATION.cover(work);
    if let Some(&signal) = RECEIVED.get() {
        emulate_default_handler(signal)?;
    }
    outcome
}
