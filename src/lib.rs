//! The `kantele` program. It is a library only so that the combined test can run it in a forked child.

mod cli;
mod config;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// With glibc's allocator, a sixth of a small S3 request is spent allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[doc(hidden)]
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let cli = cli::Cli::parse_from(arguments);
    if let Some(shell) = cli.completions {
        clap_complete::generate(shell, &mut cli::Cli::command(), "kantele", &mut std::io::stdout());
        return ExitCode::SUCCESS;
    }
    match cli.json.as_deref().map(config::read).transpose() {
        Ok(entries) => spdk_target::run(cli.into_launch(entries.unwrap_or_default())),
        Err(message) => {
            eprintln!("kantele: {message}");
            ExitCode::FAILURE
        }
    }
}
