//! The options that say what is printed, and the line for one task.

use serde::Serialize;
use serde_json::json;

use crate::terminal::{self, harmless};

/// A task, as the user is told of it.
#[derive(Serialize)]
pub struct Step {
    pub operation: &'static str,
    pub source: String,
    /// A delete has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    pub bytes: u64,
}

impl Step {
    pub fn delete(source: impl ToString, bytes: u64) -> Self {
        Self {
            operation: "delete",
            source: source.to_string(),
            destination: None,
            bytes,
        }
    }

    pub fn copy(operation: &'static str, source: impl ToString, destination: impl ToString, bytes: u64) -> Self {
        Self {
            operation,
            source: source.to_string(),
            destination: Some(destination.to_string()),
            bytes,
        }
    }

    pub(super) fn subject(&self) -> String {
        harmless(match &self.destination {
            Some(destination) => format!("{} to {destination}", self.source),
            None => self.source.clone(),
        })
    }
}

#[derive(Clone, clap::Args)]
pub struct OutputOptions {
    /// Say what would be done, and do nothing
    #[arg(long, alias = "dryrun")]
    pub dry_run: bool,
    /// Print a line of JSON for each file, and one for the whole
    #[arg(long)]
    pub(super) json: bool,
    /// Print only errors
    #[arg(short, long, alias = "only-show-errors", conflicts_with = "json")]
    pub(super) quiet: bool,
    /// Show no progress bar
    #[arg(long)]
    pub(super) no_progress: bool,
}

impl OutputOptions {
    /// For a copy whose data goes to standard output.
    pub fn silence(&mut self) {
        self.json = false;
        self.quiet = true;
    }

    /// Prints what has been done apart from a job.
    pub fn tell(&self, operation: &'static str, subject: impl ToString) -> std::io::Result<()> {
        let step = Step {
            operation,
            ..Step::delete(subject, 0)
        };
        terminal::print(self.line_for(&step, None).unwrap_or_default())
    }

    /// The line on standard output for a task that has ended, if it gets one.
    pub(super) fn line_for(&self, step: &Step, error: Option<String>) -> Option<String> {
        if self.json {
            let mut line = json!(step);
            if let Some(error) = error {
                line["error"] = error.into();
            }
            return Some(format!("{line}\n"));
        }
        let mark = if self.dry_run { "(dryrun) " } else { "" };
        (!self.quiet && error.is_none()).then(|| format!("{mark}{}: {}\n", step.operation, step.subject()))
    }
}
