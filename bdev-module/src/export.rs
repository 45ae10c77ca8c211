//! A device, as clients may ask for it.

use std::net::IpAddr;
use std::path::PathBuf;

use gusli_wire::Text;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::counts::{Counts, ExportCounts};

/// The parameters of `gusli_create_export`.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ExportConfig {
    /// What clients ask for in their hello.
    pub id: String,
    pub bdev_name: String,
    /// The path of a Unix socket, which exports may share.
    pub socket: PathBuf,
    /// What a client must present. Only its first 8 bytes travel. Without a cookie here, any is accepted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cookie: Option<String>,
    #[serde(default)]
    pub read_only: bool,
    /// Whether writes complete without waiting for a flush.
    #[serde(default)]
    pub write_back: bool,
    /// The users that may connect. Without a list, anyone who can reach a socket may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_uids: Option<Vec<u32>>,
    /// The permissions of the Unix socket, in octal. Without a mode, the umask decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub socket_mode: Option<String>,
    /// A loopback address on which to listen for TCP as well.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tcp_address: Option<IpAddr>,
    /// A loopback address on which to listen for UDP as well.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub udp_address: Option<IpAddr>,
}

impl ExportConfig {
    /// Whether a client's cookie is right. The comparison takes the same time wherever the cookies differ.
    pub(crate) fn accepts_cookie(&self, presented: Text<8>) -> bool {
        let Some(cookie) = &self.cookie else {
            return true;
        };
        let expected = Text::<8>::clipped(cookie);
        expected.as_bytes().ct_eq(presented.as_bytes()).into()
    }

    /// Whether a user may connect.
    pub(crate) fn accepts_user(&self, uid: u32) -> bool {
        match &self.allowed_uids {
            Some(allowed) => allowed.contains(&uid),
            None => true,
        }
    }
}

/// A device that is being served. Its sessions on all threads share it.
pub struct Export<D> {
    pub config: ExportConfig,
    pub device: D,
    pub counts: ExportCounts,
}

/// An entry of `gusli_get_exports`.
#[derive(Serialize)]
pub struct ExportStatus {
    #[serde(flatten)]
    pub config: ExportConfig,
    pub block_size: u32,
    pub num_blocks: u64,
    #[serde(flatten)]
    pub counts: Counts,
}
