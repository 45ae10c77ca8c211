//! What can go wrong, in words that name the cause.

use std::sync::Arc;

use kantele_runtime::{IoError, OutOfMemory, Stranded};

/// Why an open store has refused or failed a request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the store is full")]
    Full,
    #[error("the limit on {what} is {limit}")]
    Limit { what: &'static str, limit: u64 },
    #[error("the store is full: it has its limit of {0} objects, buckets, uploads and parts")]
    TooManyEntries(u64),
    #[error(
        "the store is full: its index has reached its limit of {} MiB of RAM; delete something, or raise index_memory_mib",
        .limit_bytes >> 20
    )]
    IndexFull { limit_bytes: u64 },
    #[error("the bucket holds {used_bytes} bytes, and {bytes} more would pass its quota of {quota_bytes}")]
    QuotaExceeded {
        bytes: u64,
        used_bytes: u64,
        quota_bytes: u64,
    },
    #[error("{bytes} bytes are more than the whole cache holds: its quota is {quota_bytes}")]
    LargerThanCache { bytes: u64, quota_bytes: u64 },
    #[error("the host's file system is full, under bdev {device:?}")]
    HostFull { device: String },
    #[error("the bucket does not exist")]
    NoSuchBucket,
    #[error("the bucket already exists")]
    BucketExists,
    #[error("the bucket is not empty")]
    BucketNotEmpty,
    #[error("the upload does not exist")]
    NoSuchUpload,
    /// The change names a version of a bucket, an object or a part that is no longer the current one.
    #[error("another request changed it meanwhile")]
    Changed,
    /// The change's precondition is false.
    #[error("the condition does not hold")]
    ConditionFailed { object_exists: bool },
    #[error("the data at byte {offset} of bdev {device:?} fails its checksum")]
    Damaged { device: String, offset: u64 },
    /// An object of a cache has failed its checksum, and is gone now.
    #[error("the cached object has been evicted, since {0}")]
    EvictedAsDamaged(Arc<Error>),
    #[error("could not {action} bdev {device:?}: {cause}")]
    Io {
        action: &'static str,
        device: String,
        cause: IoError,
    },
    /// Devices that no longer answer hold all the buffers.
    #[error(transparent)]
    Stranded(#[from] Stranded),
    /// A write or a flush of metadata has failed. A change that gets this error may have happened all the same.
    #[error("the store takes no writes until its bdevs work again, after this failure: {0}")]
    Halted(Arc<Error>),
    #[error("the store has been taken over by {owner}")]
    Displaced { owner: String },
    #[error("the store is open read-only")]
    ReadOnly,
    #[error("the store is closed")]
    Closed,
}

/// Fails with an error that names the limit, if the value is beyond it.
pub(crate) fn require_within(what: &'static str, value: u64, limit: u64) -> Result<(), Error> {
    if value > limit {
        return Err(Error::Limit { what, limit });
    }
    Ok(())
}

impl Error {
    /// The error for a device's failure. `action` completes the words "could not".
    pub(crate) fn io(action: &'static str, device: String, cause: IoError) -> Self {
        match cause {
            IoError::NoSpace => Self::HostFull { device },
            cause => Self::Io { action, device, cause },
        }
    }

    /// Whether this error says that the store lacks room, on its devices or in its index.
    pub fn is_lack_of_room(&self) -> bool {
        matches!(self, Self::Full | Self::TooManyEntries(_) | Self::IndexFull { .. })
    }

    /// Whether this error, or the halt that it reports, comes from the host's file system being full.
    pub fn is_host_full(&self) -> bool {
        match self {
            Self::Halted(cause) => cause.is_host_full(),
            other => matches!(other, Self::HostFull { .. }),
        }
    }
}

/// Why a store does not open, or a device cannot be added to it.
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
        "bdev {device:?} has store format {version}, and this version of Kantele reads formats up to {}",
        crate::format::VERSION
    )]
    NewerFormat { device: String, version: u32 },
    #[error("bdev {device:?} has store format 2 with the features {flags:#x}, which this version of Kantele lacks")]
    UnknownFeatures { device: String, flags: u32 },
    #[error("bdev {device:?} does not belong to the store on bdev {other:?}")]
    Foreign { device: String, other: String },
    #[error("bdevs {device:?} and {other:?} are the same device of the store, or copies of it")]
    Duplicate { device: String, other: String },
    #[error("device {index} of the store is missing: it is none of {given:?}")]
    Missing { index: usize, given: Vec<String> },
    #[error("the store on bdev {0:?} is already open elsewhere on this machine")]
    InUse(String),
    #[error("the store on bdev {device:?} is open on {owner}; close it there, or set takeover to shut that one out")]
    Owned { device: String, owner: String },
    #[error(
        "raid1 {mirror:?} is short of a leg, on which {owner} may still have the store open; \
         see that it has stopped and that no newer leg is missing, then set takeover"
    )]
    MaybeOwned { mirror: String, owner: String },
    #[error(
        "{owner} has not closed the store, and bdev {device:?} has no reservation that lasts to shut it out; \
         see that it has stopped, then set takeover"
    )]
    Unfenced { device: String, owner: String },
    #[error("the right to the store has run out while it was being opened")]
    Withdrawn,
    #[error(
        "raid1 {0:?} has no superblock, so it would take back a leg that has missed writes; \
         create it with one, or set allow_unsafe_mirror"
    )]
    ForgetfulMirror(String),
    #[error(
        "leg {behind:?} of the mirror under bdev {mirror:?} has missed writes, or is damaged. Nothing was written; \
         keep leg {keep:?}, and rebuild the other from it"
    )]
    LegBehind {
        mirror: String,
        behind: String,
        keep: String,
    },
    #[error(
        "the {part} is damaged at byte {offset} of bdev {device:?}: {cause}. Nothing was written; \
         open the store with salvage to copy out what is intact"
    )]
    Damaged {
        part: &'static str,
        device: String,
        offset: u64,
        cause: &'static str,
    },
    #[error(transparent)]
    Memory(#[from] OutOfMemory),
    #[error(transparent)]
    Store(#[from] Error),
}
