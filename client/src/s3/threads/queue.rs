//! Calls that do not block their caller.
//!
//! Invariants:
//! - A call is done only when its closure has been dropped, with all that it owns. So by then nothing uses its memory.
//! - A call that is cancelled or overdue before it has begun needs no thread to end.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use super::pool::ThreadPool;
use crate::s3::control::{self, Control};
use crate::s3::error::Error;

type Work<T> = Box<dyn FnOnce() -> Result<T, Error> + Send>;
type Notify = Box<dyn FnOnce() + Send>;

enum Stage<T> {
    Waiting(Work<T>, Notify),
    Running,
    Done(std::thread::Result<Result<T, Error>>),
    Taken,
}

struct Call<T> {
    control: Arc<Control>,
    stage: Mutex<Stage<T>>,
    is_done: Condvar,
}

impl<T> Call<T> {
    /// Runs the call, unless it has begun already.
    fn run(&self) {
        let mut stage = self.stage.lock().unwrap();
        let (work, notify) = match std::mem::replace(&mut *stage, Stage::Running) {
            Stage::Waiting(work, notify) => (work, notify),
            later => return *stage = later,
        };
        drop(stage);
        let checked_work = move || {
            self.control.check()?;
            control::under(Some(self.control.clone()), work)
        };
        let outcome = catch_unwind(AssertUnwindSafe(checked_work));
        *self.stage.lock().unwrap() = Stage::Done(outcome);
        self.is_done.notify_all();
        notify();
    }

    fn end_if_not_wanted(&self) {
        if self.control.check().is_err() {
            self.run();
        }
    }
}

/// Runs calls of any [`Client`](crate::s3::Client) on threads that it keeps, with a deadline and a way to cancel.
///
/// ```no_run
/// # use std::{sync::Arc, time::Duration};
/// # use kantele_client::s3::{CallQueue, Client, Config};
/// let client = Arc::new(Client::new(Config::from_environment()?)?);
/// let queue = CallQueue::new(8);
/// let lookup = move || client.lookup_many("cache", &["a", "b"]);
/// let pending = queue.submit(Some(Duration::from_secs(1)), lookup, || println!("done"))?;
/// let sizes = pending.wait()?;
/// # Ok::<(), kantele_client::s3::Error>(())
/// ```
pub struct CallQueue(ThreadPool);

impl CallQueue {
    /// A queue that runs up to so many calls at once. Up to 65,536 others wait their turn.
    pub fn new(calls_max: usize) -> Self {
        Self(ThreadPool::new("kantele-call", calls_max.max(1)))
    }

    /// Queues `call`, and returns at once. The client's calls in it fail once `timeout` has passed from now.
    /// `notify` runs when the result is there.
    pub fn submit<T: Send + 'static>(
        &self,
        timeout: Option<Duration>,
        call: impl FnOnce() -> Result<T, Error> + Send + 'static,
        notify: impl FnOnce() + Send + 'static,
    ) -> Result<Pending<T>, Error> {
        let call = Arc::new(Call {
            control: Control::new(timeout),
            stage: Mutex::new(Stage::Waiting(Box::new(call), Box::new(notify))),
            is_done: Condvar::new(),
        });
        let queued = call.clone();
        self.0.run(move || queued.run())?;
        Ok(Pending(call))
    }
}

/// A call that has been submitted. Dropping this value leaves the call running.
pub struct Pending<T>(Arc<Call<T>>);

impl<T> Pending<T> {
    /// Asks the call to fail with [`Error::Cancelled`]. What it has sent to the server may still take effect.
    pub fn cancel(&self) {
        self.0.control.cancel();
        self.0.end_if_not_wanted();
    }

    /// Waits for at most `patience`, which may be zero, and returns whether the call is done.
    pub fn is_done_within(&self, patience: Duration) -> bool {
        let call = &self.0;
        let wait = |time| {
            let is_under_way = |stage: &mut Stage<T>| matches!(stage, Stage::Waiting(..) | Stage::Running);
            let stage = call.stage.lock().unwrap();
            let (mut stage, _) = call.is_done.wait_timeout_while(stage, time, is_under_way).unwrap();
            !is_under_way(&mut stage)
        };
        let began = Instant::now();
        if let Some(deadline) = call.control.deadline() {
            wait(patience.min(deadline.saturating_duration_since(began)));
            call.end_if_not_wanted();
        }
        wait(patience.saturating_sub(began.elapsed()))
    }

    /// Waits for the call's result.
    pub fn wait(self) -> Result<T, Error> {
        while !self.is_done_within(Duration::MAX) {}
        let stage = std::mem::replace(&mut *self.0.stage.lock().unwrap(), Stage::Taken);
        match stage {
            Stage::Done(Ok(result)) => result,
            Stage::Done(Err(panic)) => resume_unwind(panic),
            _ => unreachable!("the call is done, and only this value takes its result"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::mpsc;

    use super::*;

    const FOR_EVER: Duration = Duration::from_secs(3600);

    #[test]
    fn calls_share_the_queues_threads() {
        let queue = CallQueue::new(2);
        let own_thread = || Ok(std::thread::current().id());
        let pending: Vec<_> = (0..100).map(|_| queue.submit(None, own_thread, || {})).collect();
        let threads: HashSet<_> = pending.into_iter().map(|call| call.unwrap().wait().unwrap()).collect();
        assert!(threads.len() <= 2);
    }

    #[test]
    fn a_waiting_call_ends_although_every_thread_is_taken() {
        let queue = CallQueue::new(1);
        let (notify, notified) = mpsc::channel();
        let submit = |timeout| {
            let notify = notify.clone();
            let pending = queue.submit(timeout, || control::sleep(FOR_EVER), move || notify.send(()).unwrap());
            pending.unwrap()
        };
        let running = submit(None);
        let cancelled = submit(None);
        let overdue = submit(Some(Duration::from_millis(1)));

        cancelled.cancel();
        assert!(matches!(cancelled.wait(), Err(Error::Cancelled)));
        assert!(matches!(overdue.wait(), Err(Error::TimedOut)));
        assert!(!running.is_done_within(Duration::ZERO));
        running.cancel();
        assert!(matches!(running.wait(), Err(Error::Cancelled)));
        drop(notify);
        assert_eq!(notified.iter().count(), 3);
    }
}
