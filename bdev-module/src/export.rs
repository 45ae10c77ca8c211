//! A device, as clients may ask for it.

use std::net::IpAddr;
use std::path::PathBuf;

use gusli_wire::Text;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::counts::{Counts, ExportCounts};

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ExportConfig {
    pub id: String,
    pub bdev_name: String,
    pub socket: PathBuf,
    /// Without it, any is accepted. Only its first 8 bytes travel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cookie: Option<String>,
    #[serde(default)]
    pub read_only: bool,
    /// Writes complete without waiting for a flush.
    #[serde(default)]
    pub write_back: bool,
    /// Without it, anyone who can reach a socket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_uids: Option<Vec<u32>>,
    /// In octal. Without it, the umask decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub socket_mode: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tcp_address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub udp_address: Option<IpAddr>,
}

impl ExportConfig {
    pub(crate) fn accepts(&self, cookie: Text<8>) -> bool {
        self.cookie
            .as_ref()
            .is_none_or(|own| Text::<8>::clipped(own).as_bytes().ct_eq(cookie.as_bytes()).into())
    }
}

pub struct Export<D> {
    pub config: ExportConfig,
    pub device: D,
    pub counts: ExportCounts,
}

#[derive(Serialize)]
pub struct ExportStatus {
    #[serde(flatten)]
    pub config: ExportConfig,
    pub block_size: u32,
    pub num_blocks: u64,
    #[serde(flatten)]
    pub counts: Counts,
}
