//! The `kantele-client` command.

mod bench_gusli;
mod bench_s3;
mod copy;
mod doctor;
mod options;
mod pattern;
mod summary;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Tools for Kantele's S3 and Gusli services. S3 settings come from AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID,
/// AWS_SECRET_ACCESS_KEY and the other usual variables, or from the AWS profile.
#[derive(Parser)]
#[command(name = "kantele-client", version)]
enum Command {
    /// Copy a file to or from an object or a Gusli export
    Cp(copy::Arguments),
    /// Make a bucket
    Mb {
        /// As s3://BUCKET
        bucket: String,
    },
    /// Measure throughput and latency
    #[command(subcommand)]
    Bench(Bench),
    /// Check this machine's RDMA devices and GPUs, and make a verified round trip by each transport
    Doctor(doctor::Arguments),
    /// Watch a target's exports, sessions, S3 traffic and store
    Top(top::Arguments),
    #[command(hide = true)]
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum Bench {
    /// Block I/O on a Gusli export
    Gusli(bench_gusli::Arguments),
    /// Uploads and downloads of objects
    S3(bench_s3::Arguments),
}

fn make_bucket(bucket: &str) -> anyhow::Result<()> {
    let mut config = kantele_client::s3::Config::from_environment()?;
    config.transport = kantele_client::s3::Transport::Http;
    Ok(kantele_client::s3::Client::new(config)?.create_bucket(options::bucket_name(bucket))?)
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Cp(arguments) => copy::run(&arguments),
        Command::Mb { bucket } => make_bucket(&bucket),
        Command::Bench(Bench::Gusli(arguments)) => bench_gusli::run(&arguments),
        Command::Bench(Bench::S3(arguments)) => bench_s3::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut Command::command(), "kantele-client", &mut std::io::stdout());
            Ok(())
        }
    };
    outcome
        .inspect_err(|error| eprintln!("kantele-client: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
