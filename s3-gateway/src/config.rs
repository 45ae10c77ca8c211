//! What an operator can set. Each struct holds the parameters of an RPC method, under the names that they have there.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use crate::protocol::auth::{Access, Grant, KeyConfig, UserConfig};

/// S3's first region, which clients assume unless they are told another.
pub(crate) const DEFAULT_REGION: &str = "us-east-1";

/// The parameters of `s3_open_store`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct StoreConfig {
    /// All of the store's bdevs, in any order.
    pub bdev_names: Vec<String>,
    /// Whether to format the bdevs that are blank.
    #[serde(default)]
    pub create_if_blank: bool,
    /// Whether to open the store read-only, and pass over damaged metadata.
    #[serde(default)]
    pub salvage: bool,
    /// The limit on objects, buckets, uploads and parts together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_objects: Option<u64>,
    /// The limit on the RAM of the store's index. The default follows from the memory that the process may use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index_memory_mib: Option<u32>,
    /// Whether to displace an owner of the store that is alive.
    #[serde(default, skip_serializing_if = "is_false")]
    pub takeover: bool,
    /// Whether to format a raid1 although it has no superblock.
    #[serde(default, skip_serializing_if = "is_false")]
    pub allow_unsafe_mirror: bool,
}

fn is_false(switch: &bool) -> bool {
    !switch
}

/// The parameters of `s3_join_cluster`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterConfig {
    /// The URLs of etcd's members.
    pub etcd: Vec<String>,
    pub cluster: String,
    /// This target's S3 URL, as the others reach it.
    pub address: String,
    /// How long a target that falls silent keeps its shards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease_seconds: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_password_file: Option<PathBuf>,
    /// A file with the certificates to trust for etcd, in place of the system's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_ca_cert: Option<PathBuf>,
    /// A file with this target's certificate towards etcd.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_cert: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_key: Option<PathBuf>,
    /// A file with the certificates to trust for the targets' addresses, in place of the system's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address_ca_cert: Option<PathBuf>,
}

/// The parameters of `s3_add_shard`. Those that [`StoreConfig`] has too mean the same.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ShardConfig {
    pub name: String,
    pub bdev_names: Vec<String>,
    #[serde(default)]
    pub create_if_blank: bool,
    /// Whether to leave the shard to other targets at first.
    #[serde(default, skip_serializing_if = "is_false")]
    pub standby: bool,
    /// Whether to open the store although a former owner cannot be shut out.
    #[serde(default, skip_serializing_if = "is_false")]
    pub takeover: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_objects: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index_memory_mib: Option<u32>,
    #[serde(default, skip_serializing_if = "is_false")]
    pub allow_unsafe_mirror: bool,
}

/// The parameters of `s3_set_bucket`. A setting that is left out stays as it is.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BucketConfig {
    pub bucket: String,
    /// The most that the bucket's objects and parts may have together, or 0 for no limit.
    pub quota_bytes: Option<u64>,
    /// Whether the bucket evicts objects when it or the store lacks room.
    pub cache: Option<bool>,
    /// The user for whom the bucket is created, if it does not exist.
    pub owner: Option<String>,
}

/// The parameters of `s3_add_listener`. A listener with a certificate and a key speaks TLS.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ListenerConfig {
    pub address: SocketAddr,
    /// A file with the certificate chain, in PEM form.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_cert: Option<PathBuf>,
    /// A file with the certificate's private key, in PEM form.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_key: Option<PathBuf>,
}

/// How the ETag of an HTTP body is made.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Etag {
    /// The body's MD5, as S3 makes it. MD5 bounds the speed of a single upload.
    Md5,
    /// A 128-bit XXH3, marked so that clients do not take it for an MD5.
    Fast,
}

/// Declares [`Options`] and [`OptionsChange`] from one list of `name: type = default`.
macro_rules! options {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr,)*) => {
        /// All options of the gateway: the answer to `s3_get_options`.
        #[derive(Clone, Serialize)]
        pub struct Options {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Default for Options {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        /// New values for some of the options: the parameters of `s3_set_options`.
        #[derive(Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct OptionsChange {
            $(pub $name: Option<$type>,)*
        }

        impl Options {
            /// These options, with the new value of each option that `change` names.
            pub(crate) fn changed(&self, change: OptionsChange) -> Self {
                Self { $($name: change.$name.unwrap_or_else(|| self.$name.clone()),)* }
            }
        }
    };
}

options! {
    /// The host name under which buckets are virtual hosts. Empty for none.
    domain: String = String::new(),
    /// The only region that requests may be signed for. Empty to accept any.
    region: String = String::new(),
    /// Whether requests that are signed with AWS Signature Version 2 are served.
    allow_sigv2: bool = true,
    etag: Etag = Etag::Md5,
    /// The heap memory of all connections together. The I/O buffers are not part of it.
    connection_memory_mib: u32 = 2048,
    /// How long a connection may wait for a request's head, or move no byte of a body.
    idle_timeout_seconds: u32 = 60,
    /// How long a multipart upload is kept when it gets no part.
    upload_expiry_seconds: u32 = 7 * 24 * 3600,
    /// The length of a day in lifecycle rules. A shorter one is for trying rules out, in buckets that are created later.
    lifecycle_day_seconds: u32 = 24 * 3600,
    /// Whether what a GET sends by RDMA is first checked against the store's checksums.
    verify_rdma_reads: bool = true,
    /// Whether the devices are told which space has been freed.
    unmap_freed_space: bool = true,
    /// The file that gets a line for each request. Empty for none.
    access_log: String = String::new(),
}

impl Options {
    /// The region that every bucket is said to be in.
    pub(crate) fn region_of_buckets(&self) -> &str {
        match self.region.as_str() {
            "" => DEFAULT_REGION,
            region => region,
        }
    }
}
