//! Running a job: its planner on this thread, and its workers beside it.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};

use kantele_client::s3::Client;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::output::OutputOptions;
use super::queue::{Queue, Work};
use super::report::Report;
use super::task::Sources;
use super::worker::Worker;
use crate::interruption::{self, CANCELLATION};
use crate::local::{FileSystems, Folder};

/// How far the planner may be ahead, in batches and large files. The bar knows the size of that much.
const PLANNED_WORK_MAX: usize = 1024;

#[derive(clap::Args)]
pub struct JobOptions {
    #[command(flatten)]
    pub output: OutputOptions,
    /// Large files, or batches of small ones, that move at once
    #[arg(short, long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=256), value_name = "COUNT")]
    jobs: u16,
}

/// The workers' end of the queue. The first error that ends the job takes its place, which stops the planner too.
struct Intake(Mutex<anyhow::Result<Receiver<Work>>>);

impl Intake {
    fn next(&self) -> Option<Work> {
        self.0.lock().unwrap().as_ref().ok()?.recv().ok()
    }

    fn give_up(&self, error: anyhow::Error) {
        let mut state = self.0.lock().unwrap();
        if state.is_ok() {
            *state = Err(error);
        }
    }
}

/// Runs the tasks that `plan` queues. When it has returned without an error, all of them are durable.
pub fn run(
    client: &Client,
    options: &JobOptions,
    sources: Sources,
    plan: impl FnOnce(&mut Queue<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    allow_many_files();
    let report = Report::new(options.output.clone(), sources);
    let file_systems = FileSystems::default();
    let work_through = |intake: &Intake| {
        let mut worker = Worker {
            client,
            report: &report,
            removes_sources: sources.are_removed,
            file_systems: &file_systems,
            folder: Folder::new(&file_systems),
            memory: None,
        };
        while let Some(work) = intake.next() {
            if let Err(error) = perform(&mut worker, work) {
                intake.give_up(error);
            }
        }
    };

    interruption::with_clean_up(|| {
        let (sender, receiver) = mpsc::sync_channel(PLANNED_WORK_MAX);
        let intake = Intake(Mutex::new(Ok(receiver)));
        let planned = std::thread::scope(|scope| {
            for _ in 0..options.jobs {
                scope.spawn(|| CANCELLATION.cover(|| work_through(&intake)));
            }
            let mut queue = Queue::new(sender, &report, sources);
            let planned = plan(&mut queue);
            // What has been planned before a failure is still done.
            planned.and(queue.close())
        });
        report.bar.finish_and_clear();
        // A worker's error is the cause, if the planner has one too.
        intake.0.into_inner().unwrap().and(planned)?;
        file_systems.flush()
    })?;
    report.finish(client.transport().name())
}

fn perform(worker: &mut Worker<'_>, work: Work) -> anyhow::Result<()> {
    CANCELLATION.check()?;
    match work {
        Work::Upload(task) => worker.upload(&task),
        Work::SmallUploads(tasks) => worker.upload_batch(&tasks),
        Work::Download(task) => worker.download(&task),
        Work::SmallDownloads(tasks) => worker.download_batch(&tasks),
        Work::Copy(task) => worker.copy(&task),
        Work::Deletes(tasks) => worker.delete_all(&tasks),
    }
}

/// Each worker may hold a batch's files open. If the limit stays too low, the files that meet it fail with that reason.
fn allow_many_files() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}
