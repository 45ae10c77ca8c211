//! The `kantele-client` command. Each subcommand has a folder; `options` and `pattern` are what they share.
//!
//! The doc comments on subcommands and on their arguments' fields are the command's help.

mod bench;
mod copy;
mod doctor;
mod options;
mod pattern;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use kantele_client::s3::{Client, Config, Transport};

/// Tools for Kantele's S3 and Gusli services. S3 settings come from AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID,
/// AWS_SECRET_ACCESS_KEY and the other usual variables, or from the AWS profile.
#[derive(Parser)]
#[command(name = "kantele-client", version)]
enum Command {
    /// Copy a file to or from an object or a Gusli export
    Cp(copy::CopyArguments),
    /// Make a bucket
    Mb {
        /// As s3://BUCKET
        bucket: String,
    },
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

fn make_bucket(bucket: &str) -> anyhow::Result<()> {
    let mut config = Config::from_environment()?;
    config.transport = Transport::Http;
    let client = Client::new(config)?;
    client.create_bucket(options::bucket_name(bucket))?;
    Ok(())
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Cp(arguments) => copy::run(&arguments),
        Command::Mb { bucket } => make_bucket(&bucket),
        Command::Bench(BenchCommand::Gusli(arguments)) => bench::run_gusli(&arguments),
        Command::Bench(BenchCommand::S3(arguments)) => bench::run_s3(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut Command::command(), "kantele-client", &mut std::io::stdout());
            Ok(())
        }
    }
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kantele-client: {error:#}");
            ExitCode::FAILURE
        }
    }
}
