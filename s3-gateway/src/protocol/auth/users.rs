//! The users, their keys, and the buckets that they have been granted.
//!
//! Invariants:
//! - An access key belongs to one user. A user has 1 to [`KEYS_PER_USER_MAX`] keys, which all give the same rights.
//! - Every grant is to a user who exists. Its bucket need not exist.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::protocol::request::is_bucket_name;

/// The limit on a user's name, and on an access key.
const NAME_BYTES_MAX: usize = 128;
const SECRET_BYTES_MAX: usize = 1024;
/// How much of a secret's file is read. It leaves room for a byte order mark and white space.
const SECRET_FILE_BYTES_MAX: u64 = 2 * SECRET_BYTES_MAX as u64;
/// A rotation needs two.
const KEYS_PER_USER_MAX: usize = 16;

/// The parameters of `s3_add_user`. They have no `Debug`, so that the secret cannot end up in a log.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct UserConfig {
    pub name: String,
    pub access_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_key_file: Option<PathBuf>,
    /// True if it is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub may_create_buckets: Option<bool>,
}

/// One more key for a user: the parameters of `s3_add_key`. They have no `Debug` either.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct KeyConfig {
    pub user: String,
    pub access_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_key_file: Option<PathBuf>,
}

/// What a user may do with a bucket. Each level includes the levels before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
    /// The level of the bucket's creator. It cannot be granted.
    #[serde(skip)]
    Own,
}

/// A user's access to another user's bucket: the parameters of `s3_add_grant`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub bucket: String,
    pub user: String,
    pub access: Access,
}

/// Why a change to the users or to their grants is refused.
#[derive(Debug, thiserror::Error)]
pub enum UserError {
    #[error("a user's name must have 1 to {NAME_BYTES_MAX} bytes and no control characters")]
    BadName,
    #[error("an access key must have 1 to {NAME_BYTES_MAX} printable ASCII characters, and no space, comma or slash")]
    BadAccessKey,
    #[error("give either secret_key or secret_key_file")]
    NotOneSecret,
    #[error("cannot read the secret key file {0:?}: {1}")]
    SecretFile(PathBuf, std::io::Error),
    #[error("a secret key must be one line of 1 to {SECRET_BYTES_MAX} bytes")]
    BadSecret,
    #[error("user {0:?} already exists")]
    Exists(String),
    #[error("user {0:?} already has that access key")]
    AccessKeyTaken(String),
    #[error("user {0:?} does not exist")]
    NoSuchUser(String),
    #[error("access key {0:?} does not exist")]
    NoSuchKey(String),
    #[error("user {0:?} has {KEYS_PER_USER_MAX} keys, which is the limit")]
    TooManyKeys(String),
    #[error("that is the last key of user {0:?}; add another first, or remove the user")]
    LastKey(String),
    #[error("{0:?} is not a valid bucket name")]
    BadBucket(String),
    #[error("user {user:?} has no grant on bucket {bucket:?}")]
    NoSuchGrant { bucket: String, user: String },
}

/// Someone who can sign requests, as the holder of one key. A user with two keys is two of these, with one name.
pub struct User {
    pub config: UserConfig,
    secret: String,
}

impl User {
    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub fn may_create_buckets(&self) -> bool {
        self.config.may_create_buckets.unwrap_or(true)
    }

    pub fn secret(&self) -> &str {
        &self.secret
    }
}

/// Whether a text has 1 to `bytes_max` bytes, and no control character.
fn is_one_line(text: &str, bytes_max: usize) -> bool {
    (1..=bytes_max).contains(&text.len()) && !text.chars().any(char::is_control)
}

/// Whether a text can be an access key. In a signature, commas and slashes separate the fields around the key.
fn is_access_key(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && byte != b',' && byte != b'/';
    (1..=NAME_BYTES_MAX).contains(&text.len()) && text.bytes().all(is_allowed)
}

/// The secret that a config gives, inline or in a file.
fn secret_of(config: &UserConfig) -> Result<String, UserError> {
    match (&config.secret_key, &config.secret_key_file) {
        (Some(secret), None) => Ok(secret.clone()),
        (None, Some(path)) => read_secret(path).map_err(|cause| UserError::SecretFile(path.clone(), cause)),
        _ => Err(UserError::NotOneSecret),
    }
}

/// The secret in a file, without the white space around it.
pub fn read_secret(path: &Path) -> io::Result<String> {
    // Any other kind of file could block the reactor, or never end.
    if !std::fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let text = io::read_to_string(File::open(path)?.take(SECRET_FILE_BYTES_MAX))?;
    let without_byte_order_mark = text.trim_start_matches('\u{feff}');
    Ok(without_byte_order_mark.trim().to_owned())
}

/// All users, and their grants.
#[derive(Clone, Default)]
pub struct Users {
    by_access_key: BTreeMap<String, Arc<User>>,
    /// The same entries. Each user's are in the order in which its keys were added.
    by_name: BTreeMap<String, Vec<Arc<User>>>,
    /// By the user's name, and then by the bucket's name.
    grants: BTreeMap<String, BTreeMap<String, Access>>,
}

impl Users {
    /// Adds a user. A secret's file is read now, and never again.
    pub fn add(&mut self, config: UserConfig) -> Result<(), UserError> {
        if self.named(&config.name).is_ok() {
            return Err(UserError::Exists(config.name));
        }
        assert!(
            !self.grants.contains_key(&config.name),
            "grants are removed with their user"
        );
        let secret = secret_of(&config)?;
        self.insert(config, secret)
    }

    /// Whether the user exists, with this key, this secret and these rights.
    pub fn has_exactly(&self, config: &UserConfig) -> Result<bool, UserError> {
        let Some(user) = self.with_access_key(&config.access_key) else {
            return Ok(false);
        };
        let has_same_rights = user.may_create_buckets() == config.may_create_buckets.unwrap_or(true);
        Ok(user.name() == config.name && has_same_rights && user.secret == secret_of(config)?)
    }

    /// Gives a user one more key.
    pub fn add_key(&mut self, key: KeyConfig) -> Result<(), UserError> {
        let config = UserConfig {
            may_create_buckets: self.named(&key.user)?.config.may_create_buckets,
            name: key.user,
            access_key: key.access_key,
            secret_key: key.secret_key,
            secret_key_file: key.secret_key_file,
        };
        let secret = secret_of(&config)?;
        self.insert(config, secret)
    }

    /// Adds a key whose secret is known, and its user if that is new.
    pub fn insert(&mut self, config: UserConfig, secret: String) -> Result<(), UserError> {
        if !is_one_line(&config.name, NAME_BYTES_MAX) {
            return Err(UserError::BadName);
        }
        if !is_access_key(&config.access_key) {
            return Err(UserError::BadAccessKey);
        }
        if !is_one_line(&secret, SECRET_BYTES_MAX) {
            return Err(UserError::BadSecret);
        }
        if let Some(other) = self.with_access_key(&config.access_key) {
            return Err(UserError::AccessKeyTaken(other.name().into()));
        }
        let keys = self.by_name.entry(config.name.clone()).or_default();
        if keys.len() == KEYS_PER_USER_MAX {
            return Err(UserError::TooManyKeys(config.name));
        }
        let user = Arc::new(User { config, secret });
        keys.push(user.clone());
        self.by_access_key.insert(user.config.access_key.clone(), user);
        Ok(())
    }

    /// Removes a user with its keys and grants. The user's buckets stay, for a user who is given the name again.
    pub fn remove(&mut self, name: &str) -> Result<(), UserError> {
        let Some(keys) = self.by_name.remove(name) else {
            return Err(UserError::NoSuchUser(name.into()));
        };
        for key in keys {
            self.by_access_key.remove(&key.config.access_key);
        }
        self.grants.remove(name);
        Ok(())
    }

    /// Removes one key of a user who has another.
    pub fn remove_key(&mut self, access_key: &str) -> Result<(), UserError> {
        let Some(user) = self.by_access_key.get(access_key) else {
            return Err(UserError::NoSuchKey(access_key.into()));
        };
        let keys = self.by_name.get_mut(user.name()).expect("both maps have every key");
        if keys.len() == 1 {
            return Err(UserError::LastKey(user.name().into()));
        }
        keys.retain(|key| key.config.access_key != access_key);
        self.by_access_key.remove(access_key);
        Ok(())
    }

    /// A user, as the holder of its first key.
    pub fn named(&self, name: &str) -> Result<&Arc<User>, UserError> {
        let first = self.by_name.get(name).and_then(|keys| keys.first());
        first.ok_or_else(|| UserError::NoSuchUser(name.into()))
    }

    pub fn with_access_key(&self, access_key: &str) -> Option<&Arc<User>> {
        self.by_access_key.get(access_key)
    }

    /// Every user, once for each of its keys.
    pub fn key_holders(&self) -> impl Iterator<Item = &Arc<User>> {
        self.by_name.values().flatten()
    }

    /// The configs that would add these users again, each with its first key and any secret that was given inline.
    pub fn configs(&self) -> Vec<UserConfig> {
        let mut configs: Vec<UserConfig> = self.by_name.values().map(|keys| keys[0].config.clone()).collect();
        configs.sort_by(|left, right| left.access_key.cmp(&right.access_key));
        configs
    }

    /// Every key, with any secret that was given inline. They are ordered by user, and then as they were added.
    pub fn keys(&self) -> Vec<KeyConfig> {
        let key_of = |user: &Arc<User>| KeyConfig {
            user: user.name().into(),
            access_key: user.config.access_key.clone(),
            secret_key: user.config.secret_key.clone(),
            secret_key_file: user.config.secret_key_file.clone(),
        };
        self.key_holders().map(key_of).collect()
    }

    /// Adds a grant, in place of any that its user has on its bucket.
    pub fn grant(&mut self, grant: Grant) -> Result<(), UserError> {
        self.named(&grant.user)?;
        if !is_bucket_name(&grant.bucket) {
            return Err(UserError::BadBucket(grant.bucket));
        }
        let buckets = self.grants.entry(grant.user).or_default();
        buckets.insert(grant.bucket, grant.access);
        Ok(())
    }

    /// Takes back a user's grant on a bucket.
    pub fn revoke(&mut self, bucket: &str, user: &str) -> Result<(), UserError> {
        let revoked = self.grants.get_mut(user).and_then(|buckets| buckets.remove(bucket));
        if revoked.is_none() {
            return Err(UserError::NoSuchGrant {
                bucket: bucket.into(),
                user: user.into(),
            });
        }
        Ok(())
    }

    /// All grants, ordered by user and then by bucket.
    pub fn grants(&self) -> Vec<Grant> {
        let mut grants = Vec::new();
        for (user, buckets) in &self.grants {
            for (bucket, &access) in buckets {
                grants.push(Grant {
                    bucket: bucket.clone(),
                    user: user.clone(),
                    access,
                });
            }
        }
        grants
    }

    /// What `user` may do with a bucket that `owner` has created, if anything.
    pub fn access(&self, user: &str, bucket: &str, owner: &str) -> Option<Access> {
        if user == owner {
            return Some(Access::Own);
        }
        self.grants.get(user)?.get(bucket).copied()
    }
}
