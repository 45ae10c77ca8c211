//! Options that several commands share.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Context;
use kantele_client::gusli::{self, Access, Device, DeviceConfig, Location};
use kantele_client::s3::{Config, DownloadCheck, Transport};

pub const TRANSPORTS: [(&str, Transport); 7] = [
    ("auto", Transport::Auto),
    ("http", Transport::Http),
    ("shm", Transport::SharedMemory),
    ("rdma", Transport::Rdma),
    ("dc", Transport::Dc),
    ("rc", Transport::Rc),
    ("shim", Transport::Shim),
];

const CHECKS: [(&str, DownloadCheck); 4] = [
    ("auto", DownloadCheck::Auto),
    ("all", DownloadCheck::All),
    ("ends", DownloadCheck::Ends),
    ("off", DownloadCheck::Off),
];

pub fn transport_name(transport: Transport) -> &'static str {
    TRANSPORTS
        .into_iter()
        .find(|(_, own)| *own == transport)
        .map_or("unknown", |(name, _)| name)
}

pub fn bucket_name(text: &str) -> &str {
    text.strip_prefix("s3://").unwrap_or(text).trim_end_matches('/')
}

/// As 4096, 4k or 8MiB. Units are powers of 1024.
pub fn size(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let is_unit = |prefix: &&str| ["", "b", "ib"].iter().any(|suffix| unit == format!("{prefix}{suffix}"));
    let power = ["", "k", "m", "g", "t"].iter().position(is_unit);
    let bytes = || digits.parse::<usize>().ok()?.checked_mul(1 << (10 * power?));
    bytes().ok_or_else(|| "give a whole number, with k, m, g or t behind it if you like".into())
}

pub fn seconds(text: &str) -> Result<std::time::Duration, String> {
    let number = text.parse::<f64>().ok().filter(|seconds| (0.0..=1e9).contains(seconds));
    number
        .map(std::time::Duration::from_secs_f64)
        .ok_or_else(|| "give a number of seconds".into())
}

fn key(text: &str) -> Result<u64, std::num::ParseIntError> {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16))
}

#[derive(clap::Args)]
#[command(next_help_heading = "RDMA")]
pub struct Rdma {
    /// RDMA device (default: the one with the local address, or else the first)
    #[arg(long, value_name = "NAME")]
    rdma_device: Option<String>,
    /// Local address for RDMA (default: the one that reaches the endpoint)
    #[arg(long, value_name = "IP")]
    rdma_address: Option<IpAddr>,
    /// Source GID (default: the RoCE v2 one nearest to the local address)
    #[arg(long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// DSCP times 4, on RoCE
    #[arg(long, default_value_t = 0, value_name = "CLASS")]
    traffic_class: u8,
    /// 0 to 15 on InfiniBand; 0 to 7, the priority, on RoCE
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=15), value_name = "LEVEL")]
    service_level: u8,
    /// InfiniBand's partition, as its place in the port's table
    #[arg(long, default_value_t = 0, value_name = "INDEX")]
    pkey_index: u16,
    /// Must equal the target's dc_key
    #[arg(long, value_parser = key, default_value = "0xffeeddcc", value_name = "KEY")]
    dc_key: u64,
}

impl Rdma {
    pub fn config(&self) -> anyhow::Result<Config> {
        let mut config = Config::from_environment()?;
        (config.rdma_device, config.rdma_address) = (self.rdma_device.clone(), self.rdma_address);
        (config.gid_index, config.traffic_class, config.dc_key) = (self.gid_index, self.traffic_class, self.dc_key);
        config.service_level = self.service_level;
        config.pkey_index = self.pkey_index;
        Ok(config)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "S3")]
pub struct S3 {
    /// How payloads move. rdma is dc (cuObject) where both ends have it, and else rc (hipobj-rc-v3)
    #[arg(long, default_value = "auto", value_parser = TRANSPORTS.map(|(name, _)| name))]
    transport: String,
    /// Fail where a payload would fall back to HTTP
    #[arg(long)]
    no_fallback: bool,
    /// What one request moves; uploads use at least 5m
    #[arg(long, value_parser = size, default_value = "16m", value_name = "SIZE")]
    block: usize,
    /// Requests in flight for each object
    #[arg(long, default_value_t = 4, value_name = "COUNT")]
    depth: usize,
    /// Send no CRC64NVME with uploads
    #[arg(long)]
    no_checksum: bool,
    /// How much of a download by RDMA is compared with the target's digest. auto is all, or ends where the NIC writes to a GPU
    #[arg(long, default_value = "auto", value_parser = CHECKS.map(|(name, _)| name))]
    check: String,
    #[command(flatten)]
    rdma: Rdma,
}

impl S3 {
    pub fn config(&self) -> anyhow::Result<Config> {
        let mut config = self.rdma.config()?;
        config.transport = TRANSPORTS
            .into_iter()
            .find(|(name, _)| *name == self.transport)
            .expect("clap checks it")
            .1;
        (config.allows_fallback, config.sends_checksums) = (!self.no_fallback, !self.no_checksum);
        config.download_check = CHECKS
            .into_iter()
            .find(|(name, _)| *name == self.check)
            .expect("clap checks it")
            .1;
        (config.part_bytes, config.in_flight) = (self.block, self.depth);
        Ok(config)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Gusli")]
pub struct Gusli {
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

impl Gusli {
    pub fn open(&self, id: &str, writes: bool) -> anyhow::Result<Device> {
        let mut config = match (&self.socket, &self.gusli_config) {
            (Some(path), _) => DeviceConfig::new(id, Location::Socket(path.clone())),
            (None, Some(path)) => {
                let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
                let found = DeviceConfig::parse(&text)?.into_iter().find(|device| device.id == id);
                found.with_context(|| format!("{path:?} lists no device {id:?}"))?
            }
            (None, None) => anyhow::bail!("give --socket or --gusli-config"),
        };
        config.cookie = self.cookie.clone().unwrap_or(config.cookie);
        config.access = if writes { config.access } else { Access::Read };
        let mut options = gusli::Options::default();
        options.fast_paths = !self.stock;
        Device::open(&config, &options).with_context(|| format!("cannot open Gusli device {id:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units() {
        for (text, bytes) in [
            ("0", 0),
            ("512b", 512),
            ("4k", 4096),
            ("8MiB", 8 << 20),
            ("1 GB", 1 << 30),
        ] {
            assert_eq!(size(text), Ok(bytes));
        }
        assert!(
            ["", "k", "1.5m", "-1", "4x", "99999999999t"]
                .into_iter()
                .all(|text| size(text).is_err())
        );
    }
}
