//! `cp`: copying between a file and an object or a Gusli export.

mod command;
mod export;
mod file;

pub use command::{CopyArguments, run};
