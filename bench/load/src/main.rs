//! The load and the bare server of the benchmarks. Each command has one thread, and prints JSON.

mod bare;
mod exchange;
mod gusli;
mod http;
mod latencies;
mod schedule;

use clap::Parser;
use rustix::process::{Resource, getrlimit, setrlimit};

#[derive(Parser)]
#[command(about = "The load and the bare server of Kantele's benchmarks")]
enum Command {
    /// Send HTTP requests: as fast as they are answered, or with --rate on a schedule
    Http(http::HttpArguments),
    /// Time Gusli reads of 4 KiB on a schedule, alone or beside other work
    Gusli(gusli::GusliArguments),
    /// Be a server that only copies between its sockets and its memory
    Serve(bare::BareArguments),
}

/// Lets the process have thousands of connections.
fn raise_descriptor_limit() -> std::io::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

fn main() -> anyhow::Result<()> {
    let command = Command::parse();
    raise_descriptor_limit()?;
    let figures = match command {
        Command::Http(arguments) => http::measure(&arguments)?,
        Command::Gusli(arguments) => gusli::measure(&arguments)?,
        Command::Serve(arguments) => return bare::serve(&arguments),
    };
    println!("{figures}");
    Ok(())
}
