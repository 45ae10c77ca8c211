//! SPDK's usual flags, spelt the same whichever SPDK is linked, and a few of our own.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::LazyLock;

use spdk_target::{ConfigEntry, Launch, PCI_ALLOWED_FLAG, spdk_version};

/// Without huge pages SPDK takes all its memory at the start. Pages that are never used cost nothing.
const NO_HUGE_MEGABYTES_MIN: usize = 1024;
const MEGABYTES_SHARED: usize = 512;
const MEGABYTES_PER_REACTOR: usize = 128;
/// SPDK 20.07 locks its trace buffer in memory, where an ordinary user has 8 MiB.
const IDLE_TRACE_ENTRIES: u32 = 32;
const TRACE_ENTRIES: u32 = 32_768;
const CORES_MAX: u32 = 1024;

static VERSION: LazyLock<String> = LazyLock::new(|| format!("{} ({})", env!("CARGO_PKG_VERSION"), spdk_version()));

/// A storage target on SPDK that serves bdevs over Gusli, S3 and S3 over RDMA.
#[derive(clap::Parser)]
#[command(name = "kantele", version = VERSION.as_str(), disable_version_flag = true, args_override_self = true)]
pub struct Cli {
    /// SPDK JSON config to apply at the start
    #[arg(short = 'c', long, alias = "config", value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Go on after an entry of the config has failed
    #[arg(long)]
    json_ignore_init_errors: bool,
    /// Socket of the RPC server
    #[arg(short, long, value_name = "PATH", default_value = "/var/tmp/spdk.sock")]
    rpc_socket: PathBuf,
    /// Start the subsystems only when the RPC framework_start_init says so
    #[arg(long)]
    wait_for_rpc: bool,

    /// Cores that run a reactor, as 0x3 or [0-1,4] (default: the first that the process may use)
    #[arg(short = 'm', long, value_name = "MASK", value_parser = Cores::available)]
    cpumask: Option<Cores>,
    /// Core of the main reactor, which also runs RPCs and commits to the store
    #[arg(short = 'p', long, alias = "master-core", value_name = "CORE")]
    main_core: Option<u32>,
    /// Reactors that serve Gusli (default: all)
    #[arg(long, value_name = "MASK", value_parser = Cores::parse)]
    gusli_cpumask: Option<Cores>,
    /// Reactors that serve S3 (default: all)
    #[arg(long, value_name = "MASK", value_parser = Cores::parse)]
    s3_cpumask: Option<Cores>,
    /// Never let an idle reactor sleep
    #[arg(long)]
    busy_poll: bool,
    /// Exit with an error if a stop takes longer than this, as it can behind a device that hangs
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    stop_timeout: u32,
    /// Fail the requests to a bdev that takes longer than this for one operation
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    device_timeout: u32,
    /// Let other SPDK processes use the same cores, as is always allowed with --no-huge
    #[arg(long)]
    disable_cpumask_locks: bool,

    /// Memory for bdevs and I/O buffers, in MB (default with --no-huge: 512 and 128 for each reactor, at least 1024)
    #[arg(short = 's', long, value_name = "MB")]
    mem_size: Option<String>,
    /// Run without huge pages
    #[arg(long)]
    no_huge: bool,
    /// Mount of hugetlbfs to take huge pages from
    #[arg(long, value_name = "PATH", conflicts_with = "no_huge")]
    huge_dir: Option<String>,
    /// Unlink the huge pages' files after the start
    #[arg(short = 'R', long, conflicts_with = "no_huge")]
    huge_unlink: bool,
    /// Keep all huge pages in one file
    #[arg(short = 'g', long, conflicts_with = "no_huge")]
    single_file_segments: bool,
    /// Number of memory channels
    #[arg(short = 'n', long, value_name = "COUNT")]
    mem_channels: Option<String>,
    /// How devices address memory
    #[arg(long, value_parser = ["pa", "va"], value_name = "MODE")]
    iova_mode: Option<String>,
    /// Address at which DPDK maps its memory
    #[arg(long, value_name = "ADDRESS")]
    base_virtaddr: Option<String>,
    /// Id under which DPDK shares its memory with other processes
    #[arg(short = 'i', long, value_name = "ID")]
    shm_id: Option<String>,

    /// Use no PCI devices
    #[arg(short = 'u', long)]
    no_pci: bool,
    /// Use only this PCI device; may be repeated
    #[arg(short = 'A', short_alias = 'W', long, alias = "pci-whitelist", value_name = "BDF")]
    pci_allowed: Vec<String>,
    /// Leave this PCI device alone; may be repeated
    #[arg(
        short = 'B',
        long,
        alias = "pci-blacklist",
        value_name = "BDF",
        conflicts_with = "pci_allowed"
    )]
    pci_blocked: Vec<String>,

    /// Log only warnings and errors
    #[arg(long)]
    silence_noticelog: bool,
    /// Turn on a debug log of SPDK, if it was built with them; may be repeated
    #[arg(short = 'L', long, value_name = "FLAG")]
    logflag: Vec<String>,
    /// Mask of SPDK's tracepoint groups to record
    #[arg(short = 'e', long, alias = "tpoint-group-mask", value_name = "MASK")]
    tpoint_group: Option<String>,
    /// Trace entries for each core, a power of two
    #[arg(long, value_name = "COUNT")]
    num_trace_entries: Option<u32>,
    /// Leave the limit on core dumps as it is
    #[arg(short = 'd', long)]
    limit_coredump: bool,
    #[arg(long, hide = true)]
    pub completions: Option<clap_complete::Shell>,
    /// Print the versions of Kantele and of the SPDK that it links
    #[arg(short = 'v', short_alias = 'V', long, action = clap::ArgAction::Version)]
    version: (),
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Cores(Vec<u32>);

impl Cores {
    fn parse(text: &str) -> Result<Self, String> {
        let listed = |list: &str| {
            let span = |item: &str| {
                let (first, last) = item.split_once('-').unwrap_or((item, item));
                Some(first.trim().parse::<u32>().ok()?..=last.trim().parse().ok().filter(|&last| last < CORES_MAX)?)
            };
            Some(
                list.split(',')
                    .map(span)
                    .collect::<Option<Vec<_>>>()?
                    .into_iter()
                    .flatten()
                    .collect(),
            )
        };
        let masked = |mask: &str| {
            let digits = mask
                .chars()
                .rev()
                .map(|digit| digit.to_digit(16))
                .collect::<Option<Vec<_>>>()?;
            Some(
                (0..CORES_MAX)
                    .filter(|core| {
                        digits
                            .get(*core as usize / 4)
                            .is_some_and(|digit| digit >> (core % 4) & 1 == 1)
                    })
                    .collect(),
            )
        };
        let cores: Option<std::collections::BTreeSet<u32>> =
            match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                Some(list) => listed(list),
                None => masked(text.trim_start_matches("0x").trim_start_matches("0X")),
            };
        cores
            .filter(|cores| !cores.is_empty())
            .map(|cores| Self(cores.into_iter().collect()))
            .ok_or("give at least one core, as 0x3 or [0-1,4]".into())
    }

    fn listed_in(path: &str, prefix: &str) -> Option<Self> {
        let text = std::fs::read_to_string(path).ok()?;
        Self::parse(&format!(
            "[{}]",
            text.lines().find_map(|line| line.strip_prefix(prefix))?.trim()
        ))
        .ok()
    }

    fn available(text: &str) -> Result<Self, String> {
        let (this, online) = (
            Self::parse(text)?,
            Self::listed_in("/sys/devices/system/cpu/online", ""),
        );
        match this
            .0
            .iter()
            .find(|core| online.as_ref().is_some_and(|online| !online.0.contains(core)))
        {
            Some(core) => Err(format!("this machine has no core {core}")),
            None => Ok(this),
        }
    }

    /// In a container, core 0 is often not among them.
    fn first_allowed() -> Self {
        Self(vec![
            Self::listed_in("/proc/self/status", "Cpus_allowed_list:").map_or(0, |allowed| allowed.0[0]),
        ])
    }
}

impl Cli {
    pub fn into_launch(self, config: Vec<ConfigEntry>) -> Launch {
        let cores: Vec<String> = self
            .cpumask
            .unwrap_or_else(Cores::first_allowed)
            .0
            .iter()
            .map(u32::to_string)
            .collect();
        let trace_entries = self.num_trace_entries.unwrap_or(if self.tpoint_group.is_some() {
            TRACE_ENTRIES
        } else {
            IDLE_TRACE_ENTRIES
        });
        let no_huge_megabytes = NO_HUGE_MEGABYTES_MIN.max(MEGABYTES_SHARED + MEGABYTES_PER_REACTOR * cores.len());
        let with_values = [
            ("-m", Some(format!("[{}]", cores.join(",")))),
            ("-p", self.main_core.map(|core| core.to_string())),
            (
                "-s",
                self.mem_size.or(self.no_huge.then(|| no_huge_megabytes.to_string())),
            ),
            ("--huge-dir", self.huge_dir),
            ("-n", self.mem_channels),
            ("--iova-mode", self.iova_mode),
            ("--base-virtaddr", self.base_virtaddr),
            ("-i", self.shm_id),
            ("-e", self.tpoint_group),
            ("--num-trace-entries", Some(trace_entries.to_string())),
        ];
        let repeated = [
            (PCI_ALLOWED_FLAG, self.pci_allowed),
            ("-B", self.pci_blocked),
            ("-L", self.logflag),
        ];
        let switches = [
            ("-R", self.huge_unlink),
            ("-g", self.single_file_segments),
            ("-u", self.no_pci),
            ("--silence-noticelog", self.silence_noticelog),
            ("-d", self.limit_coredump),
        ];
        let valued = with_values
            .into_iter()
            .map(|(flag, value)| (flag, Vec::from_iter(value)))
            .chain(repeated);
        let valued = valued.flat_map(|(flag, values)| {
            values
                .into_iter()
                .flat_map(move |value| [flag.into(), OsString::from(value)])
        });
        Launch {
            spdk_flags: valued
                .chain(switches.into_iter().filter(|(_, on)| *on).map(|(flag, _)| flag.into()))
                .collect(),
            rpc_socket: self.rpc_socket,
            no_huge: self.no_huge,
            lock_cores: !self.no_huge && !self.disable_cpumask_locks,
            busy_poll: self.busy_poll,
            stop_timeout: std::time::Duration::from_secs(self.stop_timeout.into()),
            device_timeout: std::time::Duration::from_secs(self.device_timeout.into()),
            gusli_cores: self.gusli_cpumask.map(|cores| cores.0),
            s3_cores: self.s3_cpumask.map(|cores| cores.0),
            config,
            wait_for_rpc: self.wait_for_rpc,
            ignore_config_errors: self.json_ignore_init_errors,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_a_mask_or_a_list() {
        for text in ["0x13", "13", "[0-1,4]", "[4, 0, 1, 1]"] {
            assert_eq!(Cores::parse(text), Ok(Cores(vec![0, 1, 4])), "{text}");
        }
        for text in ["", "0x0", "0xg", "[]", "[3-1]", "[0-4000000000]", "[1"] {
            assert!(Cores::parse(text).is_err(), "{text}");
        }
    }
}
