//! The `kantele` program. It is a library only so that the combined test can run it in a forked child.

mod allocator;
mod cli;
mod config;
mod cores;
mod inspect;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::cli::Cli;

/// Runs the program with these arguments, of which the first is its name.
#[doc(hidden)]
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    allocator::avoid_long_pauses();
    let cli = Cli::parse_from(arguments);
    if let Some(shell) = cli.completions {
        clap_complete::generate(shell, &mut Cli::command(), "kantele", &mut std::io::stdout());
        return ExitCode::SUCCESS;
    }
    if !cli.inspect.is_empty() {
        return inspect::print_store(&cli.inspect).map_or_else(fail, |()| ExitCode::SUCCESS);
    }
    let entries = match &cli.json {
        Some(path) => config::read(path),
        None => Ok(Vec::new()),
    };
    match entries {
        Ok(entries) => spdk_target::run(cli.into_launch(entries)),
        Err(message) => fail(message),
    }
}

fn fail(message: String) -> ExitCode {
    eprintln!("kantele: {message}");
    ExitCode::FAILURE
}
