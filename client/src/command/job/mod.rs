//! A job: the many copies or deletes of one command, run side by side under one progress bar.
//!
//! A planner puts each `task` into the `queue`, which gathers small ones into batches. Each `worker` takes work from
//! there, and tells the `report` how each task went. The report prints as the options in `output` say.

mod download;
mod output;
mod queue;
mod report;
mod run;
mod task;
mod upload;
mod worker;

pub use output::Step;
pub use queue::Queue;
pub use report::Report;
pub use run::{JobOptions, run};
pub use task::{Delete, Download, LocalFile, ServerCopy, Sources, Upload};
