//! The `kantele` program. It is a library only so that the combined test can run it in a forked child.

mod allocator;
mod cli;
mod config;
mod cores;
mod inspect;
mod manage;
mod quick_start;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use spdk_target::{Launch, StateFile};

use crate::cli::{Cli, Tool};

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
    if let Some(Tool::Rpc { arguments }) = &cli.tool {
        return fail(manage::become_tool(arguments));
    }
    prepare_launch(cli).map_or_else(fail, spdk_target::run)
}

/// Reads the files that the flags name, and with `--quick-start` first makes them.
fn prepare_launch(mut cli: Cli) -> Result<Launch, String> {
    if let Some(folder) = cli.quick_start.take() {
        cli.imply_quick_start()
            .map_err(|cause| format!("cannot find the working directory: {cause}"))?;
        quick_start::enter(folder.as_deref())?;
    }
    let entries = match &cli.json {
        Some(path) => config::read(path)?,
        None => Vec::new(),
    };
    let state = match &cli.state {
        // Only --quick-start leads here. Passing over its state would bring back the keys that have been removed.
        Some(path) if cli.wait_for_rpc && path.exists() => {
            return Err(format!(
                "--wait-for-rpc cannot heed the folder's {}; leave the flag out",
                path.display()
            ));
        }
        Some(_) if cli.wait_for_rpc => None,
        Some(path) => Some(StateFile::open(path, config::read_state).map_err(|error| error.to_string())?),
        None => None,
    };
    Ok(cli.into_launch(entries, state))
}

fn fail(message: String) -> ExitCode {
    eprintln!("kantele: {message}");
    ExitCode::FAILURE
}
