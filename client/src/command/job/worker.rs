//! One of a job's threads, and the tasks that stay on the server.
//!
//! Invariants:
//! - `mv` removes a source only when its copy is durable, and only if the source is still the version that was copied.
//! - A task's method fails for what every other task would meet too, and that ends the job. Other failures are reported.

use std::io::{self, ErrorKind};
use std::sync::Once;

use anyhow::Context;
use kantele_client::s3::{self, Client, Memory};

use super::output::Step;
use super::queue::BATCH_BYTES_MAX;
use super::report::Report;
use super::task::{Delete, ServerCopy};
use crate::local::{FileSystems, Folder};
use crate::place::Object;

pub struct Worker<'a> {
    pub client: &'a Client,
    pub report: &'a Report,
    pub removes_sources: bool,
    pub file_systems: &'a FileSystems,
    pub folder: Folder<'a>,
    /// The room for a batch, once one has come.
    pub memory: Option<Memory>,
}

impl<'a> Worker<'a> {
    /// Takes the room for a batch. A worker that goes on puts it back.
    pub fn take_memory(&mut self) -> Result<Memory, s3::Error> {
        self.memory
            .take()
            .map_or_else(|| self.client.allocate(BATCH_BYTES_MAX), Ok)
    }

    /// Moves the bar for a large file. A size that the planner did not know is added to the bar's length.
    pub fn progress(&self, planned_bytes: Option<u64>) -> impl Fn(u64, u64) + Sync + use<'a> {
        let bar = &self.report.bar;
        let first_part = Once::new();
        move |part_bytes, total_bytes| {
            if planned_bytes.is_none() {
                first_part.call_once(|| bar.inc_length(total_bytes));
            }
            bar.inc(part_bytes);
        }
    }

    /// Reports a task that has had requests of its own, with the bytes that it has moved.
    pub fn end(&self, step: Step, outcome: anyhow::Result<u64>) -> anyhow::Result<()> {
        let bytes = *outcome.as_ref().unwrap_or(&step.bytes);
        self.end_all([(Step { bytes, ..step }, outcome.map(drop))])
    }

    /// Reports tasks. Those whose error ends the job are left out, and the first such error is returned.
    pub fn end_all(&self, outcomes: impl IntoIterator<Item = (Step, anyhow::Result<()>)>) -> anyhow::Result<()> {
        let is_fatal = |(_, outcome): &(Step, anyhow::Result<()>)| outcome.as_ref().is_err_and(ends_the_job);
        let (fatal, others): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(is_fatal);
        self.report.ended(others);
        match fatal.into_iter().next() {
            Some((step, outcome)) => outcome.context(step.subject()),
            None => Ok(()),
        }
    }

    /// For `mv`: deletes the version of an object that has been copied.
    pub fn remove_source(&self, object: &Object, etag: &str) -> anyhow::Result<()> {
        if !self.removes_sources {
            return Ok(());
        }
        let deleted = self.client.delete_version(&object.bucket, &object.key, etag);
        deleted.context("it has been copied, but cannot be deleted")
    }

    pub fn copy(&self, task: &ServerCopy) -> anyhow::Result<()> {
        let ServerCopy { from, to, .. } = task;
        let copy = || {
            self.client.copy(&from.bucket, &from.key, &to.bucket, &to.key)?;
            self.report.bar.inc(task.bytes);
            self.remove_source(from, &task.etag)?;
            Ok(task.bytes)
        };
        self.end(task.step(), copy())
    }

    pub fn delete_all(&self, tasks: &[Delete]) -> anyhow::Result<()> {
        let keys = Vec::from_iter(tasks.iter().map(|task| task.object.key.as_str()));
        let outcomes = self.client.delete_many(&tasks[0].object.bucket, &keys)?;
        let outcomes = outcomes.into_iter().map(|outcome| Ok(outcome?));
        self.end_all(tasks.iter().map(Delete::step).zip(outcomes))
    }
}

fn ends_the_job(error: &anyhow::Error) -> bool {
    let is_full = |cause: &io::Error| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    match error.downcast_ref::<s3::Error>() {
        None => error.downcast_ref::<io::Error>().is_some_and(is_full),
        Some(s3::Error::System { cause, .. }) => is_full(cause),
        Some(s3::Error::Service { code, .. }) if code == "StorageFull" || code == "QuotaExceeded" => true,
        Some(error) => !error.is_of_one_key(),
    }
}
