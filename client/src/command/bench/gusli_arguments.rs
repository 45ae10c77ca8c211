//! The arguments of `bench gusli`.

use std::time::Duration;

use crate::options;

// The variants have no doc comments, since clap would add those to the help.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum AccessPattern {
    Randread,
    Randwrite,
    Randrw,
    Read,
    Write,
}

impl AccessPattern {
    pub fn only_reads(self) -> bool {
        matches!(self, Self::Read | Self::Randread)
    }

    pub fn is_sequential(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }
}

#[derive(clap::Args)]
pub struct GusliBenchArguments {
    /// The export
    #[arg(long)]
    pub(super) id: String,
    /// Those that write destroy what the device holds
    #[arg(long, value_enum, default_value = "randread")]
    pub(super) pattern: AccessPattern,
    /// Of each range
    #[arg(long, value_parser = options::parse_size, default_value = "4k")]
    pub(super) size: usize,
    /// Requests in flight for each thread
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub(super) depth: u16,
    /// Ranges in each request
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=65536))]
    pub(super) ranges: u32,
    /// Each has a session of its own
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) threads: u16,
    #[arg(long, value_parser = options::parse_seconds, default_value = "5")]
    pub(super) seconds: Duration,
    /// Where on the device to begin
    #[arg(long, value_parser = options::parse_size, default_value = "0")]
    pub(super) offset: usize,
    /// How much of the device to use (default: the rest)
    #[arg(long, value_parser = options::parse_size)]
    pub(super) span: Option<usize>,
    /// Overwrite the span with a pattern first, check every read, and read it all back at the end
    #[arg(long)]
    pub(super) verify: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    pub(super) gusli: options::GusliOptions,
}
