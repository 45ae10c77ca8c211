//! The arguments of `top`, and the choice between one printed view and a live screen.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use super::sample::RpcSocket;
use super::screen::show_live;
use super::view::view;
use crate::options;

#[derive(clap::Args)]
pub struct TopArguments {
    /// The target's RPC socket
    #[arg(short = 's', long, default_value = "/var/tmp/spdk.sock", value_name = "PATH")]
    rpc_socket: PathBuf,
    /// Seconds between two samples
    #[arg(long, value_parser = options::parse_seconds, default_value = "1", value_name = "SECONDS")]
    interval: Duration,
    /// Print one view and exit, as it does when the output is not a terminal
    #[arg(long)]
    once: bool,
}

pub fn run(arguments: &TopArguments) -> anyhow::Result<()> {
    let target = RpcSocket(&arguments.rpc_socket);
    let first = target.sample()?;
    let mut output = std::io::stdout();
    if output.is_terminal() && !arguments.once {
        return show_live(&target, arguments.interval, first);
    }
    std::thread::sleep(arguments.interval);
    let second = target.sample()?;
    for line in view(&first, &second) {
        writeln!(output, "{}", line.text)?;
    }
    Ok(())
}
