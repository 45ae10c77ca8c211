//! What the command line and the config say, in the form in which the target takes it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use s3_gateway::StateFile;

use crate::config_entry::ConfigEntry;

/// How to run the target.
pub struct Launch {
    /// Flags that go to SPDK as they are.
    pub spdk_flags: Vec<OsString>,
    pub rpc_socket: PathBuf,
    pub no_huge: bool,
    /// Whether to keep other SPDK processes off the reactors' cores.
    pub lock_cores: bool,
    /// Whether idle reactors are forbidden to sleep.
    pub busy_poll: bool,
    /// Gives the allocator's free memory back to the system, again and again. It gets a helper thread to itself.
    pub trim_heap_for_ever: fn(),
    /// How long a stop may take before the process exits with an error.
    pub stop_timeout: Duration,
    /// How long a bdev may take for one operation.
    pub device_timeout: Duration,
    /// The reactors that serve Gusli. All of them do if this is absent.
    pub gusli_cores: Option<Vec<u32>>,
    /// The reactors that serve S3. All of them do if this is absent.
    pub s3_cores: Option<Vec<u32>>,
    pub config: Vec<ConfigEntry>,
    /// What RPCs have changed in earlier runs, and where to keep what they change in this one.
    pub state: Option<StateFile>,
    /// Whether the subsystems start only when the operator calls `framework_start_init`.
    pub wait_for_rpc: bool,
    /// Whether the start goes on after an entry of the config has failed.
    pub ignore_config_errors: bool,
}
