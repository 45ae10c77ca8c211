//! Sending work to another thread's executor.

use std::sync::Arc;

use futures_channel::oneshot;
use futures_util::FutureExt;

use super::inbox::{Inbox, Message};
use super::local::Local;
use super::task::spawn;

/// Reaches an executor from any thread. Sending never fails; what is sent to an executor that has ended never runs.
#[derive(Clone)]
pub struct Remote(Arc<Inbox>);

impl Remote {
    /// A handle to this thread's executor.
    pub fn current() -> Self {
        Self(Local::current().inbox.clone())
    }

    /// Runs a function in one of the executor's next turns. Calls from one thread run in order.
    pub fn call(&self, call: impl FnOnce() + Send + 'static) {
        self.0.send(Message::Call(Box::new(call)));
    }

    /// Builds a future on the other thread and runs it there to its end, whether or not the result is awaited.
    pub fn run<T, F, M>(&self, make_future: M) -> impl Future<Output = T> + use<T, F, M>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        M: FnOnce() -> F + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.call(|| {
            let work = make_future().map(|result| {
                // The caller may have stopped waiting.
                let _ = sender.send(result);
            });
            spawn(work).detach();
        });
        receiver.map(|result| result.expect("executors outlive the work that is sent to them"))
    }
}
