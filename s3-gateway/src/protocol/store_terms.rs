//! The store's errors, limits and objects, in S3's terms. No other file of this folder knows the store.

use kantele_runtime::IoError;
use kantele_store::{Error as StoreError, Object, Upload};

use super::error::{Code, S3Error};
use super::lifecycle::Subject;
use super::request::KEY_BYTES_MAX;

const _: () = assert!(
    KEY_BYTES_MAX <= kantele_store::limits::KEY_BYTES_MAX,
    "the store must take every key that a request may name"
);

impl From<StoreError> for S3Error {
    fn from(error: StoreError) -> Self {
        let code = match error {
            // The request does not fit what is stored.
            StoreError::NoSuchBucket => Code::NoSuchBucket,
            StoreError::BucketExists => Code::BucketAlreadyExists,
            StoreError::BucketNotEmpty => Code::BucketNotEmpty,
            StoreError::NoSuchUpload => Code::NoSuchUpload,
            StoreError::Changed => Code::OperationAborted,
            StoreError::ConditionFailed { object_exists: true } => return Self::precondition_failed(),
            StoreError::ConditionFailed { object_exists: false } => return Self::no_such_key(),
            StoreError::EvictedAsDamaged(_) => Code::NoSuchKey,
            StoreError::Limit { .. } | StoreError::LargerThanCache { .. } => Code::EntityTooLarge,
            StoreError::ReadOnly => Code::AccessDenied,

            // There is no room until something is deleted.
            StoreError::QuotaExceeded { .. } => Code::QuotaExceeded,
            StoreError::Full | StoreError::HostFull { .. } => Code::StorageFull,
            StoreError::TooManyEntries(_) | StoreError::IndexFull { .. } => Code::StorageFull,
            StoreError::Halted(_) if error.is_host_full() => Code::StorageFull,

            // The same request may work later.
            StoreError::Io {
                cause: IoError::TimedOut,
                ..
            } => Code::ServiceUnavailable,
            StoreError::Stranded(_) | StoreError::Halted(_) => Code::ServiceUnavailable,
            StoreError::Displaced { .. } | StoreError::Closed => Code::ServiceUnavailable,

            // A device has failed.
            StoreError::Damaged { .. } | StoreError::Io { .. } => Code::InternalError,
        };
        code.because(error.to_string())
    }
}

/// What answers say of an object, whether it is in this store or in another shard.
pub trait ObjectFacts {
    fn key(&self) -> &str;
    fn modified_ms(&self) -> u64;
    fn bytes(&self) -> u64;
    fn attributes(&self) -> &[u8];
}

impl ObjectFacts for Object {
    fn key(&self) -> &str {
        self.key()
    }

    fn modified_ms(&self) -> u64 {
        self.modified_ms()
    }

    fn bytes(&self) -> u64 {
        self.content.bytes()
    }

    fn attributes(&self) -> &[u8] {
        self.attributes()
    }
}

/// What answers say of a multipart upload, whether it is in this store or in another shard.
pub trait UploadFacts {
    fn key(&self) -> &str;
    fn id(&self) -> u64;
    fn created_ms(&self) -> u64;
    fn attributes(&self) -> &[u8];
}

impl UploadFacts for Upload {
    fn key(&self) -> &str {
        self.key()
    }

    fn id(&self) -> u64 {
        self.id()
    }

    fn created_ms(&self) -> u64 {
        self.created_ms()
    }

    fn attributes(&self) -> &[u8] {
        self.attributes()
    }
}

impl<'a> Subject<'a> {
    /// A stored object that has these tags.
    pub fn of(object: &'a Object, tags: &'a [(String, String)]) -> Self {
        Self {
            key: object.key(),
            bytes: object.content.bytes(),
            tags,
        }
    }
}
