//! What a job prints: a line for each task, one progress bar, and a summary.

use std::sync::Mutex;

use anyhow::ensure;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::json;

use super::output::{OutputOptions, Step};
use super::task::Sources;
use crate::options::report_fallback;
use crate::terminal::{self, harmless};

#[derive(Default, Serialize)]
struct Totals {
    copied: u64,
    /// Of the files that have been copied.
    bytes: u64,
    deleted: u64,
    failed: u64,
    #[serde(skip)]
    has_fallen_back: bool,
}

impl Totals {
    fn done(&self) -> u64 {
        self.copied + self.deleted
    }

    /// `verb` is what has been done to the files that count as copied.
    fn describe(&self, verb: &str, transport: &str) -> String {
        let payload = format!("{} by {transport}", HumanBytes(self.bytes));
        match (self.copied, self.deleted) {
            (0, 0) => "found nothing to do".into(),
            (0, deleted) => format!("deleted {deleted}"),
            (1, 0) => format!("{verb} {payload}"),
            (copied, 0) => format!("{verb} {copied} files, {payload}"),
            (copied, deleted) => format!("deleted {deleted} and {verb} {copied}, {payload}"),
        }
    }
}

fn style_of(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is well formed")
}

pub struct Report {
    options: OutputOptions,
    /// A copy of one file prints its summary alone.
    names_each_task: bool,
    is_move: bool,
    pub bar: ProgressBar,
    totals: Mutex<Totals>,
}

impl Report {
    pub fn new(options: OutputOptions, sources: Sources) -> Self {
        let bar = if options.quiet || options.no_progress || options.dry_run {
            ProgressBar::hidden()
        } else {
            ProgressBar::new(0)
        };
        Self {
            names_each_task: !sources.is_one_file || options.json || options.dry_run,
            is_move: sources.are_removed,
            options,
            bar: bar
                .with_style(style_of("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} {msg}"))
                .with_finish(ProgressFinish::AndClear),
            totals: Mutex::default(),
        }
    }

    /// For a pipe, whose length nobody knows.
    pub fn show_only_bytes(&self) {
        self.bar.set_style(style_of("{bytes} {bytes_per_sec}"));
    }

    pub fn is_dry_run(&self) -> bool {
        self.options.dry_run
    }

    /// Counts and prints tasks that have ended. A failure to print them does not stop the job; the summary meets it again.
    pub fn ended(&self, outcomes: impl IntoIterator<Item = (Step, anyhow::Result<()>)>) {
        let mut totals = self.totals.lock().unwrap();
        let mut lines = String::new();
        for (mut step, outcome) in outcomes {
            if self.is_move {
                step.operation = "move";
            }
            let error = outcome.err().map(|error| format!("{error:#}"));
            if let Some(error) = &error {
                totals.failed += 1;
                let line = format!("{} failed: {}: {}", step.operation, step.subject(), harmless(error));
                self.bar.suspend(|| eprintln!("kantele-client: {line}"));
            } else if step.destination.is_some() {
                totals.copied += 1;
                totals.bytes += step.bytes;
            } else {
                totals.deleted += 1;
            }
            if self.names_each_task {
                lines.extend(self.options.line_for(&step, error));
            }
        }
        self.bar.set_message(format!("{} done", totals.done()));
        if !lines.is_empty() {
            let _ = self.bar.suspend(|| terminal::print(lines));
        }
    }

    /// Tells the user of the first payload that has gone by HTTP, though another transport was chosen.
    pub fn note_fallback(&self, reason: Option<&String>) {
        if let Some(reason) = reason
            && !std::mem::replace(&mut self.totals.lock().unwrap().has_fallen_back, true)
        {
            self.bar.suspend(|| report_fallback(reason));
        }
    }

    /// Prints the summary, and fails if any task has.
    pub fn finish(self, transport: &str) -> anyhow::Result<()> {
        self.bar.finish_and_clear();
        let totals = self.totals.lock().unwrap();
        let transport = if totals.has_fallen_back { "http" } else { transport };
        let seconds = self.bar.elapsed().as_secs_f64();
        let did_nothing_but_fail = totals.failed > 0 && totals.done() == 0;
        if self.options.json {
            let mut summary = json!(*totals);
            summary["operation"] = "summary".into();
            summary["dry_run"] = self.options.dry_run.into();
            summary["transport"] = transport.into();
            summary["seconds"] = seconds.into();
            terminal::print(format!("{summary}\n"))?;
        } else if !self.options.quiet && !self.options.dry_run && !did_nothing_but_fail {
            let verb = if self.is_move { "moved" } else { "copied" };
            terminal::print(format!("{} in {seconds:.2} s\n", totals.describe(verb, transport)))?;
        }
        ensure!(
            totals.failed == 0,
            "{} of {} failed",
            totals.failed,
            totals.failed + totals.done()
        );
        Ok(())
    }
}
