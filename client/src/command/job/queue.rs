//! The planner's end of a job. It gathers small tasks into batches, and waits when the workers are behind.
//!
//! Invariant: a batch is about one bucket, and its values fit a worker's memory together.

use std::sync::mpsc::SyncSender;

use anyhow::anyhow;

use super::output::Step;
use super::report::Report;
use super::task::{Delete, Download, ServerCopy, Sources, Upload};

/// A larger file gets requests of its own.
const SMALL_BYTES_MAX: u64 = 1 << 20;
pub const BATCH_BYTES_MAX: usize = 8 << 20;
const BATCH_TASKS_MAX: usize = 256;

/// What a worker takes at a time.
pub enum Work {
    Upload(Upload),
    SmallUploads(Vec<Upload>),
    Download(Download),
    SmallDownloads(Vec<Download>),
    Copy(ServerCopy),
    Deletes(Vec<Delete>),
}

/// A batch that is being gathered.
struct Batch<T> {
    bucket: String,
    tasks: Vec<T>,
    bytes: u64,
    as_work: fn(Vec<T>) -> Work,
}

impl<T> Batch<T> {
    fn new(as_work: fn(Vec<T>) -> Work) -> Self {
        Self {
            bucket: String::new(),
            tasks: Vec::new(),
            bytes: 0,
            as_work,
        }
    }

    /// Adds a task. If that does not fit, it begins the next batch, and the full one is returned.
    fn add(&mut self, bucket: String, task: T, bytes: u64) -> Option<Work> {
        let has_room = self.tasks.len() < BATCH_TASKS_MAX && self.bytes + bytes <= BATCH_BYTES_MAX as u64;
        let full = if has_room && self.bucket == bucket {
            None
        } else {
            self.take()
        };
        self.bucket = bucket;
        self.tasks.push(task);
        self.bytes += bytes;
        full
    }

    fn take(&mut self) -> Option<Work> {
        self.bytes = 0;
        let tasks = std::mem::take(&mut self.tasks);
        (!tasks.is_empty()).then(|| (self.as_work)(tasks))
    }
}

/// Its methods fail only when the job has been given up.
pub struct Queue<'a> {
    workers: SyncSender<Work>,
    pub report: &'a Report,
    sources: Sources,
    uploads: Batch<Upload>,
    downloads: Batch<Download>,
    deletes: Batch<Delete>,
}

impl<'a> Queue<'a> {
    pub(super) fn new(workers: SyncSender<Work>, report: &'a Report, sources: Sources) -> Self {
        Self {
            workers,
            report,
            sources,
            uploads: Batch::new(Work::SmallUploads),
            downloads: Batch::new(Work::SmallDownloads),
            deletes: Batch::new(Work::Deletes),
        }
    }

    pub fn removes_sources(&self) -> bool {
        self.sources.are_removed
    }

    pub fn upload(&mut self, task: Upload) -> anyhow::Result<()> {
        if !self.admit(task.bytes(), || task.step()) {
            return Ok(());
        }
        let work = match task.bytes() {
            // A file that is copied alone goes by a plain PUT, and gets the ETag that other clients would give it.
            Some(bytes @ ..=SMALL_BYTES_MAX) if !self.sources.is_one_file => {
                self.uploads.add(task.object.bucket.clone(), task, bytes)
            }
            _ => Some(Work::Upload(task)),
        };
        self.send(work)
    }

    pub fn download(&mut self, task: Download) -> anyhow::Result<()> {
        if !self.admit(task.bytes(), || task.step()) {
            return Ok(());
        }
        let work = match task.bytes() {
            Some(bytes @ ..=SMALL_BYTES_MAX) => self.downloads.add(task.object.bucket.clone(), task, bytes),
            _ => Some(Work::Download(task)),
        };
        self.send(work)
    }

    pub fn copy(&mut self, task: ServerCopy) -> anyhow::Result<()> {
        if !self.admit(Some(task.bytes), || task.step()) {
            return Ok(());
        }
        self.send(Some(Work::Copy(task)))
    }

    pub fn delete(&mut self, task: Delete) -> anyhow::Result<()> {
        if !self.admit(None, || task.step()) {
            return Ok(());
        }
        let work = self.deletes.add(task.object.bucket.clone(), task, 0);
        self.send(work)
    }

    /// Reports a task that cannot even begin. The job goes on.
    pub fn refuse(&self, step: Step, reason: anyhow::Error) {
        self.report.ended([(step, Err(reason))]);
    }

    /// Hands over the batches that are not full.
    pub(super) fn close(mut self) -> anyhow::Result<()> {
        for work in [self.uploads.take(), self.downloads.take(), self.deletes.take()] {
            self.send(work)?;
        }
        Ok(())
    }

    /// Counts a task's bytes for the bar, and says whether the task is to run. In a dry run, it is only printed.
    fn admit(&self, bytes: Option<u64>, step: impl FnOnce() -> Step) -> bool {
        if self.report.is_dry_run() {
            self.report.ended([(step(), Ok(()))]);
            return false;
        }
        self.report.bar.inc_length(bytes.unwrap_or(0));
        true
    }

    fn send(&self, work: Option<Work>) -> anyhow::Result<()> {
        let Some(work) = work else { return Ok(()) };
        let sent = self.workers.send(work);
        sent.map_err(|_| anyhow!("the job has been given up"))
    }
}
