//! The arguments that say which HTTP requests to make.

use std::net::SocketAddr;
use std::num::NonZeroUsize;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Work {
    /// GETs that go round the numbered keys
    Get,
    /// PUTs of new keys, in no order
    Put,
    /// One PUT of each numbered key
    Fill,
}

#[derive(clap::Args)]
pub struct Traffic {
    pub work: Work,
    /// The server, as IP:PORT
    #[arg(long)]
    pub address: SocketAddr,
    /// What each path starts with, such as /BUCKET/FOLDER/. It must need no escaping
    #[arg(long)]
    pub prefix: String,
    /// The bytes of each object
    #[arg(long, default_value_t = 4096)]
    pub size: usize,
    /// How many numbered keys there are
    #[arg(long, default_value = "256")]
    pub keys: NonZeroUsize,
    #[arg(long, default_value = "32")]
    pub connections: NonZeroUsize,
    /// End early after so many requests, with those that warm the connections. It keeps a store from filling up
    #[arg(long)]
    pub requests_max: Option<usize>,
    /// Without it, requests are not signed
    #[arg(long, requires = "secret_key")]
    pub access_key: Option<String>,
    #[arg(long, requires = "access_key")]
    pub secret_key: Option<String>,
}
