//! Threads for calls that block, such as `fdatasync`, which must not run on a reactor.

use std::io;
use std::sync::{OnceLock, mpsc};

use futures_channel::oneshot;
use futures_util::FutureExt;
use rustix::thread::{CpuSet, sched_setaffinity};

static CPUS: OnceLock<CpuSet> = OnceLock::new();

/// Sets where helpers run. Otherwise each would inherit the one core of the reactor that started it.
pub fn reserve_helper_cpus(cpus: CpuSet) {
    // The first caller decides.
    let _ = CPUS.set(cpus);
}

/// Runs calls one at a time, in order. Its thread ends when its last handle is dropped.
#[derive(Clone)]
pub struct Helper(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Helper {
    pub fn new(name: &str) -> io::Result<Self> {
        let (sender, calls) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            if let Some(Err(error)) = CPUS.get().map(|cpus| sched_setaffinity(None, cpus)) {
                log::warn!("a helper thread shares a reactor's core: {error}");
            }
            calls.into_iter().for_each(|call| call());
        })?;
        Ok(Self(sender))
    }

    /// For work that nobody waits for, such as dropping something large.
    pub fn detach(&self, call: impl FnOnce() + Send + 'static) {
        self.0
            .send(Box::new(call))
            .expect("the thread runs for as long as its handle lives");
    }

    /// Each caller keeps one call outstanding at most. One whose future has been dropped before its turn is skipped.
    pub fn run<T, C>(&self, call: C) -> impl Future<Output = T> + use<T, C>
    where
        T: Send + 'static,
        C: FnOnce() -> T + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.detach(|| {
            if !sender.is_canceled() {
                drop(sender.send(call()));
            }
        });
        receiver.map(|result| result.expect("the thread runs every call that it was given"))
    }
}
