use std::sync::Arc;

use kantele_runtime::{IoError, OutOfMemory};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the store is full")]
    Full,
    #[error("the limit on {what} is {limit}")]
    Limit { what: &'static str, limit: u64 },
    #[error("the store is full: it has its limit of {0} objects, buckets, uploads and parts")]
    TooManyEntries(u64),
    #[error("the store is too full for an upload of this size: its free space is in too many fragments")]
    Fragmented,
    #[error("the bucket does not exist")]
    NoSuchBucket,
    #[error("the bucket already exists")]
    BucketExists,
    #[error("the bucket is not empty")]
    BucketNotEmpty,
    #[error("the upload does not exist")]
    NoSuchUpload,
    #[error("another request changed it meanwhile")]
    Changed,
    #[error("the condition does not hold")]
    ConditionFailed { object_exists: bool },
    #[error("the data at byte {offset} of bdev {device:?} fails its checksum")]
    Damaged { device: String, offset: u64 },
    #[error("could not {action} bdev {device:?}: {cause}")]
    Io { action: &'static str, device: String, cause: IoError },
    #[error("the store takes no writes until it is closed and opened again, after this failure: {0}")]
    Halted(Arc<Error>),
    #[error("the store is open read-only")]
    ReadOnly,
    #[error("the store is closed")]
    Closed,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("a store needs between 1 and {} bdevs", crate::limits::DEVICES_MAX)]
    DeviceCount,
    #[error("bdev {device:?} has blocks of {block_bytes} bytes; a store needs a size that divides 4096")]
    BlockSize { device: String, block_bytes: u32 },
    #[error("bdev {device:?} has {bytes} bytes, and the store needs {needed} of it")]
    TooSmall { device: String, bytes: u64, needed: u64 },
    #[error("bdev {0:?} is blank; set create_if_blank to format it")]
    Blank(String),
    #[error("bdev {device:?} holds something other than a store (byte {offset} is not zero), and was left untouched")]
    NotBlank { device: String, offset: u64 },
    #[error("bdev {0:?} does not keep what is written to it")]
    Forgetful(String),
    #[error("both copies of the superblock of bdev {0:?} are damaged")]
    SuperblocksDamaged(String),
    #[error(
        "bdev {device:?} has store format {version}, and this version of Kantele reads format {}",
        crate::format::VERSION
    )]
    NewerFormat { device: String, version: u32 },
    #[error("bdev {device:?} does not belong to the store on bdev {other:?}")]
    Foreign { device: String, other: String },
    #[error("bdevs {device:?} and {other:?} are the same device of the store, or copies of it")]
    Duplicate { device: String, other: String },
    #[error("device {index} of the store is missing: it is none of {given:?}")]
    Missing { index: usize, given: Vec<String> },
    #[error("the store on bdev {0:?} is already open elsewhere on this machine")]
    InUse(String),
    #[error(
        "the {part} is damaged at byte {offset} of bdev {device:?}: {cause}. Nothing was written; \
         open the store with salvage to copy out what is intact"
    )]
    Damaged { part: &'static str, device: String, offset: u64, cause: &'static str },
    #[error(transparent)]
    Memory(#[from] OutOfMemory),
    #[error(transparent)]
    Store(#[from] Error),
}
