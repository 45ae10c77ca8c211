//! What one target asks of a shard, for a request that it has authorised itself.
//!
//! A call is a POST to [`PATH`], with a [`Call`] in postcard's encoding. The URI has the body's hash, so the stamp covers
//! the body. The answer starts with the value that the call's variant names, and a failure is an ordinary S3 error.
//!
//! Invariants:
//! - Targets of two releases talk to each other during an upgrade. So variants are only ever added, at the end.

use serde::{Deserialize, Serialize};

use super::records::{BucketRecord, ShardName};
use crate::protocol::error::{Code, S3Error};
use crate::protocol::store_terms::{ObjectFacts, UploadFacts};

pub const PATH: &str = "/.kantele/call";
pub const HASH_PARAMETER: &str = "sha256";
/// The length of the value at the start of an answer.
pub const ANSWER_BYTES_HEADER: &str = "x-kantele-answer-bytes";
/// The limit on a call, and on the value in an answer. The usage of all buckets takes up to a quarter.
pub const BYTES_MAX: usize = 8 << 20;

#[derive(Deserialize, Serialize)]
pub enum Call {
    /// Gives a `Vec<BucketUsage>`.
    Usage,
    OnBucket {
        name: String,
        created_ms: u64,
        action: Action,
    },
}

impl Call {
    pub fn on(bucket: &BucketRecord, action: Action) -> Self {
        Self::OnBucket {
            name: bucket.name.clone(),
            created_ms: bucket.created_ms,
            action,
        }
    }
}

#[derive(Deserialize, Serialize)]
pub enum Action {
    /// Gives a `Vec<RemoteObject>`: the page's objects, and the first object under each of its common prefixes.
    ListObjects(Listing),
    /// Gives a `Vec<RemoteUpload>`, in the same way.
    ListUploads(Listing),
    /// Gives a `Result<(), Refusal>` for each.
    DeleteObjects(Vec<Deletion>),
    /// Gives a [`RemoteObject`], behind which come the bytes of the range.
    Read {
        key: String,
        /// As in `x-amz-copy-source-range`.
        range: Option<String>,
    },
    /// Deletes the shard's part of a bucket that is marked for that, if the part is empty.
    DeleteBucket,
    /// Gives the shard's share of the quota, as a `u64`. With `gives_up_slack`, it first lets go of what it does not use.
    Share { gives_up_slack: bool },
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Listing {
    pub prefix: String,
    pub delimiter: Option<String>,
    pub marker: String,
    /// Where the index puts the marker.
    pub from: Vec<u8>,
    pub limit: usize,
    /// For a cache, the shards that are asked. Each lists only the keys that it is the home of among these.
    pub among: Option<Vec<ShardName>>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct RemoteObject {
    pub key: String,
    pub modified_ms: u64,
    pub bytes: u64,
    /// Only those that the call's purpose needs.
    pub attributes: Vec<u8>,
}

impl ObjectFacts for RemoteObject {
    fn key(&self) -> &str {
        &self.key
    }

    fn modified_ms(&self) -> u64 {
        self.modified_ms
    }

    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn attributes(&self) -> &[u8] {
        &self.attributes
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub struct RemoteUpload {
    pub key: String,
    pub id: u64,
    pub created_ms: u64,
    /// Only those that a listing needs.
    pub attributes: Vec<u8>,
}

impl UploadFacts for RemoteUpload {
    fn key(&self) -> &str {
        &self.key
    }

    fn id(&self) -> u64 {
        self.id
    }

    fn created_ms(&self) -> u64 {
        self.created_ms
    }

    fn attributes(&self) -> &[u8] {
        &self.attributes
    }
}

/// One entry of a DeleteObjects, with the names that it has there.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Deletion {
    pub key: String,
    pub version_id: Option<String>,
    pub e_tag: Option<String>,
    pub size: Option<u64>,
    pub last_modified_time: Option<String>,
}

/// An S3 error as text, with the names that it has in an error document.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Refusal {
    pub code: String,
    pub message: String,
}

impl From<S3Error> for Refusal {
    fn from(error: S3Error) -> Self {
        Self {
            code: format!("{:?}", error.code),
            message: error.message.into(),
        }
    }
}

impl From<Refusal> for S3Error {
    fn from(refusal: Refusal) -> Self {
        let code = Code::named(&refusal.code).unwrap_or(Code::InternalError);
        code.because(refusal.message)
    }
}
