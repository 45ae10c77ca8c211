//! What an operator can set. These are the parameters of the RPC methods, as they are.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use crate::protocol::auth::{Access, Grant, UserConfig};

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct StoreConfig {
    pub bdev_names: Vec<String>,
    #[serde(default)]
    pub create_if_blank: bool,
    /// Read-only, and past damaged metadata.
    #[serde(default)]
    pub salvage: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_objects: Option<u64>,
    /// Displaces an owner that is alive.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takeover: bool,
    /// Formats a raid1 although it has no superblock.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_unsafe_mirror: bool,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ListenerConfig {
    pub address: SocketAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_cert: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Etag {
    Md5,
    Fast,
}

/// Declares the options once, as the full set and as a change to some of them.
macro_rules! options {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr,)*) => {
        #[derive(Clone, Serialize)]
        pub struct Options {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Default for Options {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        #[derive(Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct OptionsChange {
            $(pub $name: Option<$type>,)*
        }

        impl Options {
            pub(crate) fn changed(&self, change: OptionsChange) -> Self {
                Self { $($name: change.$name.unwrap_or_else(|| self.$name.clone()),)* }
            }
        }
    };
}

options! {
    /// For virtual-hosted requests. Empty for none.
    domain: String = String::new(),
    /// Empty to accept signatures for any.
    region: String = String::new(),
    etag: Etag = Etag::Md5,
    /// For all connections together, beside the I/O buffers.
    connection_memory_mib: u32 = 2048,
    idle_timeout_seconds: u32 = 60,
    upload_expiry_seconds: u32 = 7 * 24 * 3600,
    verify_rdma_reads: bool = true,
    unmap_freed_space: bool = true,
    /// A file. Empty for none.
    access_log: String = String::new(),
}
