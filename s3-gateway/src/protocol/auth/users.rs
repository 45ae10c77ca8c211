//! The users, their keys, and the buckets that they have been granted.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::sigv4::SigningKey;

const NAME_BYTES_MAX: usize = 128;
const SECRET_BYTES_MAX: usize = 1024;

/// It has no `Debug`, so that the secret cannot end up in a log.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct UserConfig {
    pub name: String,
    pub access_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_key_file: Option<PathBuf>,
}

/// Each includes those before it. `Own` cannot be granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
    #[serde(skip)]
    Own,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub bucket: String,
    pub user: String,
    pub access: Access,
}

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
    #[error("{0:?} is not a valid bucket name")]
    BadBucket(String),
    #[error("user {user:?} has no grant on bucket {bucket:?}")]
    NoSuchGrant { bucket: String, user: String },
}

pub struct User {
    pub config: UserConfig,
    secret: String,
    /// With the scope that it is for, which changes once a day.
    signing_key: Mutex<Option<(String, SigningKey)>>,
}

impl User {
    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub(super) fn signing_key(&self, scope: &str) -> SigningKey {
        let mut cached = self.signing_key.lock().unwrap();
        cached.take_if(|(own, _)| own != scope);
        cached
            .get_or_insert_with(|| (scope.into(), SigningKey::derive(&self.secret, scope)))
            .1
            .clone()
    }
}

fn read_secret(path: &PathBuf) -> std::io::Result<String> {
    // Anything else could block the reactor, or never end.
    if !std::fs::metadata(path)?.is_file() {
        return Err(std::io::Error::other("it is not a regular file"));
    }
    let text = std::io::read_to_string(std::io::Read::take(
        std::fs::File::open(path)?,
        2 * SECRET_BYTES_MAX as u64,
    ))?;
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}

#[derive(Clone, Default)]
pub struct Users {
    by_access_key: BTreeMap<String, Arc<User>>,
    /// By user, and then by bucket.
    grants: BTreeMap<String, BTreeMap<String, Access>>,
}

impl Users {
    pub fn add(&mut self, config: UserConfig) -> Result<(), UserError> {
        let is_key_byte = |byte: u8| byte.is_ascii_graphic() && !b",/".contains(&byte);
        if !(1..=NAME_BYTES_MAX).contains(&config.name.len()) || config.name.chars().any(char::is_control) {
            return Err(UserError::BadName);
        } else if !(1..=NAME_BYTES_MAX).contains(&config.access_key.len())
            || !config.access_key.bytes().all(is_key_byte)
        {
            return Err(UserError::BadAccessKey);
        } else if self.named(&config.name).is_ok() {
            return Err(UserError::Exists(config.name));
        } else if let Some(other) = self.by_access_key.get(&config.access_key) {
            return Err(UserError::AccessKeyTaken(other.name().into()));
        }
        let secret = match (&config.secret_key, &config.secret_key_file) {
            (Some(secret), None) => secret.clone(),
            (None, Some(path)) => read_secret(path).map_err(|cause| UserError::SecretFile(path.clone(), cause))?,
            _ => return Err(UserError::NotOneSecret),
        };
        if !(1..=SECRET_BYTES_MAX).contains(&secret.len()) || secret.chars().any(char::is_control) {
            return Err(UserError::BadSecret);
        }
        self.by_access_key.insert(
            config.access_key.clone(),
            Arc::new(User {
                config,
                secret,
                signing_key: Mutex::default(),
            }),
        );
        Ok(())
    }

    /// Its grants go with it. Its buckets stay, for a user who is given the name again.
    pub fn remove(&mut self, name: &str) -> Result<(), UserError> {
        self.by_access_key.remove(&self.named(name)?.config.access_key.clone());
        self.grants.remove(name);
        Ok(())
    }

    fn named(&self, name: &str) -> Result<&Arc<User>, UserError> {
        self.by_access_key
            .values()
            .find(|user| user.name() == name)
            .ok_or_else(|| UserError::NoSuchUser(name.into()))
    }

    pub fn with_access_key(&self, access_key: &str) -> Option<&Arc<User>> {
        self.by_access_key.get(access_key)
    }

    pub fn configs(&self) -> Vec<UserConfig> {
        self.by_access_key.values().map(|user| user.config.clone()).collect()
    }

    pub fn grant(&mut self, Grant { bucket, user, access }: Grant) -> Result<(), UserError> {
        self.named(&user)?;
        if !crate::protocol::request::is_bucket_name(&bucket) {
            return Err(UserError::BadBucket(bucket));
        }
        self.grants.entry(user).or_default().insert(bucket, access);
        Ok(())
    }

    pub fn revoke(&mut self, bucket: &str, user: &str) -> Result<(), UserError> {
        let removed = self.grants.get_mut(user).and_then(|buckets| buckets.remove(bucket));
        removed.map(drop).ok_or_else(|| UserError::NoSuchGrant {
            bucket: bucket.into(),
            user: user.into(),
        })
    }

    pub fn grants(&self) -> Vec<Grant> {
        let grant = |user: &String, (bucket, &access): (&String, &Access)| Grant {
            bucket: bucket.clone(),
            user: user.clone(),
            access,
        };
        self.grants
            .iter()
            .flat_map(|(user, buckets)| buckets.iter().map(move |entry| grant(user, entry)))
            .collect()
    }

    pub fn access(&self, user: &str, bucket: &str, owner: &str) -> Option<Access> {
        if user == owner {
            Some(Access::Own)
        } else {
            self.grants.get(user)?.get(bucket).copied()
        }
    }
}
