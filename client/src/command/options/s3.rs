//! The options that make an S3 client, and the names that the command gives to buckets.

use std::net::IpAddr;

use kantele_client::s3::{Client, Config, DownloadCheck, Given, Transport};

use super::values::{parse_key, parse_size};

const CHECKS: [(&str, DownloadCheck); 4] = [
    ("auto", DownloadCheck::Auto),
    ("all", DownloadCheck::All),
    ("ends", DownloadCheck::Ends),
    ("off", DownloadCheck::Off),
];

/// The value that a table has for a name which clap has accepted.
fn value_named<T: Copy>(table: &[(&str, T)], wanted: &str) -> T {
    let entry = table.iter().find(|(name, _)| *name == wanted);
    let (_, value) = entry.expect("clap allows only the table's names");
    *value
}

/// The name of a bucket that is given as `s3://BUCKET`, or bare.
pub fn bucket_name(text: &str) -> &str {
    text.strip_prefix("s3://").unwrap_or(text).trim_end_matches('/')
}

/// Tells the user why a payload went by HTTP. The reason may be the server's text, which must not drive the terminal.
pub fn report_fallback(reason: &str) {
    eprintln!("fell back to HTTP: {}", reason.replace(char::is_control, " "));
}

/// These may stand before or after the subcommand, as with `aws`.
#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerOptions {
    /// The server, as http://HOST:PORT (default: AWS_ENDPOINT_URL, or the profile's)
    #[arg(long, global = true, value_name = "URL")]
    endpoint_url: Option<String>,
    /// The profile in AWS's files. Its keys come before those in variables
    #[arg(long, global = true, value_name = "NAME")]
    profile: Option<String>,
    /// The region to sign for
    #[arg(long, global = true, value_name = "NAME")]
    region: Option<String>,
}

impl ServerOptions {
    fn config(&self) -> anyhow::Result<Config> {
        let mut config = Config::from_environment_but(Given {
            endpoint: self.endpoint_url.clone(),
            keys: None,
            profile: self.profile.clone(),
        })?;
        config.region = self.region.clone().unwrap_or(config.region);
        Ok(config)
    }

    /// A client for requests that move no payload.
    pub fn plain_client(&self) -> anyhow::Result<Client> {
        let mut config = self.config()?;
        config.transport = Transport::Http;
        Ok(Client::new(config)?)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "RDMA")]
pub struct RdmaOptions {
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
    #[arg(long, value_parser = parse_key, default_value = "0xffeeddcc", value_name = "KEY")]
    dc_key: u64,
}

impl RdmaOptions {
    /// The settings of the environment, with these options added.
    pub fn config(&self, server: &ServerOptions) -> anyhow::Result<Config> {
        let mut config = server.config()?;
        config.rdma_device = self.rdma_device.clone();
        config.rdma_address = self.rdma_address;
        config.gid_index = self.gid_index;
        config.traffic_class = self.traffic_class;
        config.service_level = self.service_level;
        config.pkey_index = self.pkey_index;
        config.dc_key = self.dc_key;
        Ok(config)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "S3")]
pub struct S3Options {
    /// How payloads move. rdma is dc (cuObject) where both ends have it, and else rc (hipobj-rc-v3)
    #[arg(long, default_value = "auto", value_parser = Transport::NAMED.map(|(name, _)| name))]
    transport: String,
    /// Fail where a payload would fall back to HTTP
    #[arg(long)]
    no_fallback: bool,
    /// What one request moves; uploads use at least 5m
    #[arg(long, value_parser = parse_size, default_value = "16m", value_name = "SIZE")]
    pub block: usize,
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
    rdma: RdmaOptions,
}

impl S3Options {
    /// The settings of the environment, with these options added.
    fn config(&self, server: &ServerOptions) -> anyhow::Result<Config> {
        let mut config = self.rdma.config(server)?;
        config.transport = value_named(&Transport::NAMED, &self.transport);
        config.allows_fallback = !self.no_fallback;
        config.part_bytes = self.block;
        config.in_flight = self.depth;
        config.sends_checksums = !self.no_checksum;
        config.download_check = value_named(&CHECKS, &self.check);
        Ok(config)
    }

    /// Makes a client. If a target's shared memory is closed to this user, that is said, since all else would work.
    pub fn client(&self, server: &ServerOptions) -> anyhow::Result<Client> {
        let client = Client::new(self.config(server)?)?;
        if let Some(reason) = client.shared_memory_obstacle() {
            eprintln!("using {}: {reason}", client.transport().name());
        }
        Ok(client)
    }
}
