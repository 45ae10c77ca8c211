//! Threads that run jobs. They are started as the jobs need them, and end when they have been idle for a while.
//!
//! Invariants:
//! - Jobs begin in their order. A job waits only while the pool has all the threads that it may or can have.
//! - A job that has been accepted is run, even if the pool is dropped.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::s3::error::Error;

const IDLE_TIME_MAX: Duration = Duration::from_secs(60);
/// Further jobs are refused.
pub const WAITING_JOBS_MAX: usize = 65_536;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    /// The threads that run a job.
    busy: usize,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_news: Condvar,
}

pub struct ThreadPool {
    shared: Arc<Shared>,
    name: &'static str,
    threads_max: usize,
}

impl ThreadPool {
    pub fn new(name: &'static str, threads_max: usize) -> Self {
        Self {
            shared: Arc::default(),
            name,
            threads_max,
        }
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        let mut state = self.shared.state.lock().unwrap();
        if state.jobs.len() >= WAITING_JOBS_MAX {
            return Err(Error::Config(format!("{WAITING_JOBS_MAX} calls are waiting already")));
        }
        let has_free_thread = state.threads > state.busy + state.jobs.len();
        if !has_free_thread && state.threads < self.threads_max {
            let shared = self.shared.clone();
            let builder = std::thread::Builder::new().name(self.name.into());
            match builder.spawn(move || shared.serve()) {
                Ok(_) => state.threads += 1,
                Err(cause) if state.threads == 0 => return Err(Error::system("start a thread")(cause)),
                // The job only has to wait.
                Err(_) => {}
            }
        }
        state.jobs.push_back(Box::new(job));
        drop(state);
        self.shared.has_news.notify_one();
        Ok(())
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.state.lock().unwrap().is_closed = true;
        self.shared.has_news.notify_all();
    }
}

impl Shared {
    fn serve(&self) {
        let mut state = self.state.lock().unwrap();
        loop {
            let is_idle = |state: &mut State| state.jobs.is_empty() && !state.is_closed;
            (state, _) = self.has_news.wait_timeout_while(state, IDLE_TIME_MAX, is_idle).unwrap();
            let Some(job) = state.jobs.pop_front() else {
                state.threads -= 1;
                return;
            };
            state.busy += 1;
            drop(state);
            // Each job tells its own caller of a panic.
            let _ = catch_unwind(AssertUnwindSafe(job));
            state = self.state.lock().unwrap();
            state.busy -= 1;
        }
    }
}
