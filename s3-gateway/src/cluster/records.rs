//! What a cluster keeps in etcd: a JSON value under each [`Key`]. A field that a release does not know is ignored.

use kantele_etcd::Revision;
use kantele_placement::ShardHash;
use serde::{Deserialize, Serialize};

use crate::protocol::auth::tables::{KeyEntry, Overrides, UserEntry, UserTables, overlay, record};
use crate::protocol::auth::{Access, Users};

/// The version of these records, and of what targets say to each other.
pub const FORMAT: u32 = 1;
pub const SHARDS_MAX: usize = 256;
pub const BUCKETS_MAX: usize = 10_000;
/// etcd takes requests of 1.5 MiB, unless it is told otherwise.
pub const USERS_BYTES_MAX: usize = 1 << 20;

/// A key below the cluster's prefix.
#[derive(Clone, Copy)]
pub enum Key<'a> {
    Identity,
    /// Its value is `null`. Each change that all targets must follow writes it, so its revision orders those changes.
    Version,
    Users,
    Bucket(&'a str),
    /// Its value is `null`, and it marks a bucket while a target deletes that. It goes with that target's lease.
    Deletion(&'a str),
    Shard(&'a str),
    /// Its value is `null`, and it stands in place of a shard whose store the operator has given up.
    Forgotten(&'a str),
    /// By the shard's name. It goes with its owner's lease.
    Owner(&'a str),
    /// By the target's address. It goes with that target's lease.
    Target(&'a str),
}

impl<'a> Key<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        match text.split_once('/').unwrap_or((text, "")) {
            ("identity", _) => Some(Self::Identity),
            ("version", _) => Some(Self::Version),
            ("users", _) => Some(Self::Users),
            ("buckets", name) => Some(Self::Bucket(name)),
            ("deletions", name) => Some(Self::Deletion(name)),
            ("shards", name) => Some(Self::Shard(name)),
            ("forgotten", name) => Some(Self::Forgotten(name)),
            ("owners", name) => Some(Self::Owner(name)),
            ("targets", address) => Some(Self::Target(address)),
            _ => None,
        }
    }

    pub fn under(self, prefix: &str) -> String {
        match self {
            Self::Identity => format!("{prefix}identity"),
            Self::Version => format!("{prefix}version"),
            Self::Users => format!("{prefix}users"),
            Self::Bucket(name) => format!("{prefix}buckets/{name}"),
            Self::Deletion(name) => format!("{prefix}deletions/{name}"),
            Self::Shard(name) => format!("{prefix}shards/{name}"),
            Self::Forgotten(name) => format!("{prefix}forgotten/{name}"),
            Self::Owner(name) => format!("{prefix}owners/{name}"),
            Self::Target(address) => format!("{prefix}targets/{address}"),
        }
    }
}

/// It is written once, by the first target. It has no `Debug`, so that the secret cannot end up in a log.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct Identity {
    pub format: u32,
    /// By this the targets know each other.
    pub secret: String,
}

/// A shard's name, which is all that a key's place depends on.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(from = "String", into = "String")]
pub struct ShardName {
    pub text: String,
    pub hash: ShardHash,
}

impl From<String> for ShardName {
    fn from(text: String) -> Self {
        let hash = ShardHash::of(&text);
        Self { text, hash }
    }
}

impl From<ShardName> for String {
    fn from(name: ShardName) -> Self {
        name.text
    }
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct BucketRecord {
    pub name: String,
    /// It also tells the bucket from an earlier one of its name.
    pub created_ms: u64,
    pub owner: String,
    pub tags: Vec<(String, String)>,
    /// The shards that were live when the bucket was made. They never change, and a cache does not go by them.
    pub shards: Vec<ShardName>,
    /// 0 for none.
    pub quota_bytes: u64,
    pub is_cache: bool,
    /// The lifecycle rules, as a store keeps them.
    #[serde(with = "hex")]
    pub rules: Vec<u8>,
}

impl BucketRecord {
    /// Whether this shard's store is to have the bucket.
    pub fn is_on(&self, shard: &str) -> bool {
        self.is_cache || self.shards.iter().any(|name| name.text == shard)
    }

    /// Whether several shards take their shares of the quota as they need them.
    pub fn shares_quota(&self) -> bool {
        self.quota_bytes > 0 && !self.is_cache && self.shards.len() > 1
    }
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct ShardRecord {
    /// In hex.
    pub store_id: String,
    /// Whether every bdev of the store shuts a former owner out for good, as its last owner has found.
    pub is_fenced: bool,
    /// For a store in RAM, its target's address. That target alone may make a blank store in its place.
    pub in_memory_of: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// The owner has won the shard, and fences and mounts its store. Requests get 503.
    Opening,
    Serving,
    /// The shard is being handed over. Requests wait.
    Moving,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct OwnerRecord {
    pub address: String,
    pub phase: Phase,
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct TargetRecord {
    /// The shards that the target is ready to own.
    pub shards: Vec<String>,
    /// The revision of [`Key::Version`] that the target, and each store that it serves, has followed.
    pub applied: Revision,
}

/// The users, their keys and their grants. What has been removed stays as `null`, so that no config brings it back.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct UsersRecord {
    users: Overrides<UserEntry>,
    keys: Overrides<KeyEntry>,
    grants: Overrides<Access>,
}

impl UsersRecord {
    /// A target's own users, with this record laid over them.
    pub fn over(&self, own: &Users) -> UserTables {
        const WINNER: &str = "the cluster";
        let own = UserTables::of(own).without_secret_files();
        UserTables {
            users: overlay("user", WINNER, &own.users, &self.users),
            keys: overlay("access key", WINNER, &own.keys, &self.keys),
            grants: overlay("grant", WINNER, &own.grants, &self.grants),
        }
    }

    /// This record, with the change from `before` to `after`.
    pub fn with_change(&self, before: &Users, after: &Users) -> Self {
        let before = UserTables::of(before).without_secret_files();
        let after = UserTables::of(after).without_secret_files();
        let mut changed = self.clone();
        record(&mut changed.users, &before.users, &after.users);
        record(&mut changed.keys, &before.keys, &after.keys);
        record(&mut changed.grants, &before.grants, &after.grants);
        changed
    }
}
