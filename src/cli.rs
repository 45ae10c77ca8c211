//! SPDK's usual flags, spelt the same whichever SPDK is linked, and a few of our own.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use spdk_target::{ConfigEntry, Launch, PCI_ALLOWED_FLAG, StateFile, spdk_version};

use crate::cores::Cores;
use crate::quick_start;

/// Without huge pages SPDK takes all its memory at the start. Pages that are never used cost nothing.
const NO_HUGE_MEGABYTES_MIN: usize = 1024;
const MEGABYTES_SHARED: usize = 512;
const MEGABYTES_PER_REACTOR: usize = 128;
/// SPDK 20.07 locks its trace buffer in memory, where an ordinary user has 8 MiB.
const IDLE_TRACE_ENTRIES: u32 = 32;
const TRACE_ENTRIES: u32 = 32_768;

static VERSION: LazyLock<String> = LazyLock::new(|| format!("{} ({})", env!("CARGO_PKG_VERSION"), spdk_version()));

/// A storage target on SPDK that serves bdevs over Gusli, S3 and S3 over RDMA.
#[derive(clap::Parser)]
#[command(name = "kantele", version = VERSION.as_str(), disable_version_flag = true, args_override_self = true)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub tool: Option<Tool>,

    /// Run in a folder (default: ~/.local/share/kantele), where the first start makes a config, a key and two files.
    /// It implies --json config.json --state state.json --no-huge -u
    #[arg(long, value_name = "FOLDER")]
    pub quick_start: Option<Option<PathBuf>>,
    /// SPDK JSON config to apply at the start
    #[arg(short = 'c', long, alias = "config", value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// File that keeps the users, keys, grants and options that are set by RPC. It wins over the config
    #[arg(long, value_name = "FILE", conflicts_with = "wait_for_rpc")]
    pub state: Option<PathBuf>,
    /// Go on after an entry of the config has failed
    #[arg(long)]
    json_ignore_init_errors: bool,
    /// Socket of the RPC server
    #[arg(short, long, value_name = "PATH", default_value = "/var/tmp/spdk.sock")]
    rpc_socket: PathBuf,
    /// Start the subsystems only when the RPC framework_start_init says so
    #[arg(long)]
    pub wait_for_rpc: bool,

    /// Cores that run a reactor, as 0x3 or [0-1,4] (default: the first that the process may use)
    #[arg(short = 'm', long, value_name = "MASK", value_parser = Cores::parse_online)]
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
    /// Print the superblocks, the log and the index of the store in these files or block devices, and exit
    #[arg(long, value_name = "FILE", num_args = 1.., exclusive = true)]
    pub inspect: Vec<PathBuf>,
    #[arg(long, hide = true)]
    pub completions: Option<clap_complete::Shell>,
    /// Print the versions of Kantele and of the SPDK that it links
    #[arg(short = 'v', short_alias = 'V', long, action = clap::ArgAction::Version)]
    version: (),
}

#[derive(clap::Subcommand)]
pub enum Tool {
    /// Manage a running target; `kantele rpc --help` lists the methods
    #[command(disable_help_flag = true)]
    Rpc {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
}

impl Cli {
    /// Sets what `--quick-start` implies. Paths that were given go on starting from where the command was typed.
    pub fn imply_quick_start(&mut self) -> std::io::Result<()> {
        for path in [self.json.as_mut(), self.state.as_mut(), Some(&mut self.rpc_socket)]
            .into_iter()
            .flatten()
        {
            *path = std::path::absolute(&path)?;
        }
        self.json.get_or_insert(quick_start::CONFIG_FILE.into());
        self.state.get_or_insert(quick_start::STATE_FILE.into());
        self.no_huge = true;
        self.no_pci = true;
        Ok(())
    }

    /// Combines the flags with the config and the state that they name.
    pub fn into_launch(self, config: Vec<ConfigEntry>, state: Option<StateFile>) -> Launch {
        Launch {
            spdk_flags: self.spdk_flags(),
            rpc_socket: self.rpc_socket,
            no_huge: self.no_huge,
            lock_cores: !self.no_huge && !self.disable_cpumask_locks,
            busy_poll: self.busy_poll,
            trim_heap_for_ever: crate::allocator::trim_for_ever,
            stop_timeout: Duration::from_secs(self.stop_timeout.into()),
            device_timeout: Duration::from_secs(self.device_timeout.into()),
            gusli_cores: self.gusli_cpumask.map(Cores::into_vec),
            s3_cores: self.s3_cpumask.map(Cores::into_vec),
            config,
            state,
            wait_for_rpc: self.wait_for_rpc,
            ignore_config_errors: self.json_ignore_init_errors,
        }
    }

    /// The flags that SPDK handles itself, as the linked SPDK spells them.
    fn spdk_flags(&self) -> Vec<OsString> {
        let reactors = self.cpumask.clone().unwrap_or_else(Cores::first_allowed);
        let mut flags = SpdkFlags::default();

        flags.add_values("-m", [reactors.to_list()]);
        flags.add_values("-p", self.main_core);
        flags.add_values("-s", self.memory_size(&reactors));
        flags.add_values("--huge-dir", &self.huge_dir);
        flags.add_values("-n", &self.mem_channels);
        flags.add_values("--iova-mode", &self.iova_mode);
        flags.add_values("--base-virtaddr", &self.base_virtaddr);
        flags.add_values("-i", &self.shm_id);
        flags.add_values("-e", &self.tpoint_group);
        flags.add_values("--num-trace-entries", [self.trace_entries()]);
        flags.add_values(PCI_ALLOWED_FLAG, &self.pci_allowed);
        flags.add_values("-B", &self.pci_blocked);
        flags.add_values("-L", &self.logflag);

        flags.add_switch("-R", self.huge_unlink);
        flags.add_switch("-g", self.single_file_segments);
        flags.add_switch("-u", self.no_pci);
        flags.add_switch("--silence-noticelog", self.silence_noticelog);
        flags.add_switch("-d", self.limit_coredump);
        flags.0
    }

    /// The value of `-s`. With huge pages SPDK needs none, and takes memory as it goes.
    fn memory_size(&self, reactors: &Cores) -> Option<String> {
        if self.mem_size.is_some() || !self.no_huge {
            return self.mem_size.clone();
        }
        let megabytes = MEGABYTES_SHARED + MEGABYTES_PER_REACTOR * reactors.count();
        Some(megabytes.max(NO_HUGE_MEGABYTES_MIN).to_string())
    }

    fn trace_entries(&self) -> u32 {
        match self.num_trace_entries {
            Some(count) => count,
            None if self.tpoint_group.is_some() => TRACE_ENTRIES,
            None => IDLE_TRACE_ENTRIES,
        }
    }
}

/// A command line for SPDK, as it is built up.
#[derive(Default)]
struct SpdkFlags(Vec<OsString>);

impl SpdkFlags {
    /// Adds a flag once for each value, and so not at all for `None` or an empty list.
    fn add_values(&mut self, flag: &str, values: impl IntoIterator<Item = impl ToString>) {
        for value in values {
            self.0.push(flag.into());
            self.0.push(value.to_string().into());
        }
    }

    fn add_switch(&mut self, flag: &str, is_on: bool) {
        if is_on {
            self.0.push(flag.into());
        }
    }
}
