//! The options that open a Gusli export.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use kantele_client::gusli::{self, Access, Device, DeviceConfig, Location};

/// What a subcommand will do with an export.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    ReadOnly,
    Write,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Gusli")]
pub struct GusliOptions {
    /// The server's socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// A Gusli config file that lists the device, in place of --socket
    #[arg(long, value_name = "FILE", conflicts_with = "socket")]
    gusli_config: Option<PathBuf>,
    /// The export's cookie
    #[arg(long, env = "KANTELE_GUSLI_COOKIE", hide_env_values = true)]
    cookie: Option<String>,
    /// Speak stock Gusli, as NVIDIA's client does
    #[arg(long)]
    stock: bool,
}

/// The entry that a Gusli config file has for a device.
fn listed_device(path: &Path, id: &str) -> anyhow::Result<DeviceConfig> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
    let devices = DeviceConfig::parse(&text)?;
    let found = devices.into_iter().find(|device| device.id == id);
    found.with_context(|| format!("{path:?} lists no device {id:?}"))
}

impl GusliOptions {
    /// Opens a session with the export that has this id.
    pub fn open(&self, id: &str, intent: Intent) -> anyhow::Result<Device> {
        let mut config = match (&self.socket, &self.gusli_config) {
            (Some(socket), _) => DeviceConfig::new(id, Location::Socket(socket.clone())),
            (None, Some(config_file)) => listed_device(config_file, id)?,
            (None, None) => bail!("give --socket or --gusli-config"),
        };
        if let Some(cookie) = &self.cookie {
            config.cookie = cookie.clone();
        }
        if intent == Intent::ReadOnly {
            config.access = Access::Read;
        }
        let mut options = gusli::Options::default();
        options.fast_paths = !self.stock;
        Device::open(&config, &options).with_context(|| format!("cannot open Gusli device {id:?}"))
    }
}
