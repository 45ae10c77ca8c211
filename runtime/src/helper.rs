//! Threads for calls that block, such as `fdatasync`, which must not run on a reactor.

use std::io;
use std::sync::{OnceLock, mpsc};

use futures_channel::oneshot;
use futures_util::FutureExt;
use rustix::thread::{CpuSet, sched_setaffinity};

type Call = Box<dyn FnOnce() + Send>;

static CPUS: OnceLock<CpuSet> = OnceLock::new();

/// Sets where helpers run. Otherwise each would inherit the one core of the reactor that started it.
pub fn reserve_helper_cpus(cpus: CpuSet) {
    // The first caller decides.
    let _ = CPUS.set(cpus);
}

/// The life of a helper's thread.
fn serve(calls: mpsc::Receiver<Call>) {
    if let Some(cpus) = CPUS.get()
        && let Err(error) = sched_setaffinity(None, cpus)
    {
        log::warn!("a helper thread shares a reactor's core: {error}");
    }
    for call in calls {
        call();
    }
}

/// A thread that runs calls one at a time, in order. The thread ends when its last handle is dropped.
#[derive(Clone)]
pub struct Helper(mpsc::Sender<Call>);

impl Helper {
    /// Starts a thread with this name.
    pub fn new(name: &str) -> io::Result<Self> {
        let (sender, calls) = mpsc::channel();
        std::thread::Builder::new().name(name.into()).spawn(|| serve(calls))?;
        Ok(Self(sender))
    }

    /// Queues work that nobody waits for, such as dropping something large.
    pub fn detach(&self, call: impl FnOnce() + Send + 'static) {
        self.0
            .send(Box::new(call))
            .expect("the thread runs for as long as its handle lives");
    }

    /// Queues a call, and gives its result. The call is skipped if the future is dropped before the call's turn.
    ///
    /// Each caller keeps one call outstanding at most, which bounds the queue.
    pub fn run<T, C>(&self, call: C) -> impl Future<Output = T> + use<T, C>
    where
        T: Send + 'static,
        C: FnOnce() -> T + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.detach(|| {
            if sender.is_canceled() {
                return;
            }
            let result = call();
            // The caller may have stopped waiting meanwhile.
            let _ = sender.send(result);
        });
        receiver.map(|result| result.expect("the thread runs every call that it was given"))
    }
}
