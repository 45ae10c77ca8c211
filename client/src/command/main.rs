//! The `kantele-client` command.
//!
//! The subcommands are in `bench`, `copy`, `doctor`, `list`, `remove` and `top`. Those that work on many files find them
//! with `tree`, and run a `job`. The doc comments on subcommands and on their arguments' fields are the command's help.

mod bench;
mod copy;
mod doctor;
mod interruption;
mod job;
mod list;
mod local;
mod options;
mod pattern;
mod place;
mod remove;
mod terminal;
mod top;
mod tree;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Tools for Kantele's S3 and Gusli services. S3 settings come from AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID,
/// AWS_SECRET_ACCESS_KEY and the other usual variables, or from the AWS profile.
#[derive(Parser)]
#[command(name = "kantele-client", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    server: options::ServerOptions,
}

#[derive(Subcommand)]
enum Command {
    /// List buckets, or objects
    Ls(list::ListArguments),
    /// Count the objects under a prefix, and their bytes
    Du(list::UsageArguments),
    /// Copy files, folders, objects or a pipe to or from S3, or a file to or from a Gusli export
    Cp(copy::CopyArguments),
    /// Copy, and then remove each source
    Mv(copy::TransferArguments),
    /// Copy what is new or has changed
    Sync(copy::SyncArguments),
    /// Delete objects
    Rm(remove::RemoveArguments),
    /// Make a bucket
    Mb {
        /// As s3://BUCKET
        bucket: String,
    },
    /// Remove a bucket
    Rb(remove::RemoveBucketArguments),
    /// Measure throughput and latency
    #[command(subcommand)]
    Bench(BenchCommand),
    /// Check this machine's RDMA devices and GPUs, and make a verified round trip by each transport
    Doctor(doctor::DoctorArguments),
    /// Watch a target's exports, sessions, S3 traffic and store
    Top(top::TopArguments),
    #[command(hide = true)]
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum BenchCommand {
    /// Block I/O on a Gusli export
    Gusli(bench::GusliBenchArguments),
    /// Uploads and downloads of objects
    S3(bench::S3BenchArguments),
}

fn run(Arguments { command, server }: Arguments) -> anyhow::Result<()> {
    match command {
        Command::Ls(arguments) => list::list(&arguments, &server),
        Command::Du(arguments) => list::usage(&arguments, &server),
        Command::Cp(arguments) => copy::run_copy(&arguments, &server),
        Command::Mv(arguments) => copy::run_move(&arguments, &server),
        Command::Sync(arguments) => copy::run_sync(&arguments, &server),
        Command::Rm(arguments) => remove::remove_objects(&arguments, &server),
        Command::Mb { bucket } => Ok(server.plain_client()?.create_bucket(options::bucket_name(&bucket))?),
        Command::Rb(arguments) => remove::remove_bucket(&arguments, &server),
        Command::Bench(BenchCommand::Gusli(arguments)) => bench::run_gusli(&arguments),
        Command::Bench(BenchCommand::S3(arguments)) => bench::run_s3(&arguments, &server),
        Command::Doctor(arguments) => doctor::run(&arguments, &server),
        Command::Top(arguments) => top::run(&arguments),
        Command::Completions { shell } => {
            clap_complete::generate(
                shell,
                &mut Arguments::command(),
                "kantele-client",
                &mut std::io::stdout(),
            );
            Ok(())
        }
    }
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kantele-client: {}", terminal::harmless(format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
