//! Handing jobs to a task beside the committer, one at a time.

use futures_channel::{mpsc, oneshot};
use futures_util::FutureExt;

use super::queue::JobEnd;

/// A job, and a sender whose dropping tells those who wait that the job has ended.
pub type Jobs<J> = mpsc::UnboundedReceiver<(J, oneshot::Sender<()>)>;

/// The committer's handle on such a task. Dropping it makes the task end.
pub struct Starter<J> {
    jobs: mpsc::UnboundedSender<(J, oneshot::Sender<()>)>,
    /// The end of the last job that was started.
    last: Option<JobEnd>,
}

impl<J> Starter<J> {
    pub fn new() -> (Self, Jobs<J>) {
        let (jobs, receiver) = mpsc::unbounded();
        (Self { jobs, last: None }, receiver)
    }

    /// The end of the job that is running, if one is.
    pub fn running(&self) -> Option<JobEnd> {
        let end = self.last.as_ref()?;
        let has_ended = end.clone().now_or_never().is_some();
        if has_ended { None } else { Some(end.clone()) }
    }

    /// Starts a job, and returns its end. With no job, that end has come already.
    pub fn start(&mut self, job: Option<J>) -> JobEnd {
        assert!(self.running().is_none());
        let (sender, receiver) = oneshot::channel();
        if let Some(job) = job {
            let sent = self.jobs.unbounded_send((job, sender));
            sent.expect("jobs are done for as long as commits are");
        }
        self.last.insert(receiver.shared()).clone()
    }
}
