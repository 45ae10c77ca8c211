//! Turning users into tables, and back.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::overrides::Table;
use crate::protocol::auth::users::{Access, Grant, UserConfig, UserError, Users};

#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct UserEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    may_create_buckets: Option<bool>,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct KeyEntry {
    user: String,
    /// The secret is kept even if it came from a file, which may be gone at the next start.
    secret_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    secret_key_file: Option<PathBuf>,
}

/// Who may do what.
#[derive(Default)]
pub struct UserTables {
    pub users: Table<UserEntry>,
    /// By access key.
    pub keys: Table<KeyEntry>,
    /// By `BUCKET/USER`. A bucket's name has no slash.
    pub grants: Table<Access>,
}

impl UserTables {
    pub fn of(users: &Users) -> Self {
        let mut tables = Self::default();
        for holder in users.key_holders() {
            let config = &holder.config;
            let user = UserEntry {
                may_create_buckets: config.may_create_buckets,
            };
            let key = KeyEntry {
                user: config.name.clone(),
                secret_key: holder.secret().into(),
                secret_key_file: config.secret_key_file.clone(),
            };
            tables.users.insert(config.name.clone(), user);
            tables.keys.insert(config.access_key.clone(), key);
        }
        for Grant { bucket, user, access } in users.grants() {
            tables.grants.insert(format!("{bucket}/{user}"), access);
        }
        tables
    }

    /// Leaves out where the secrets came from, since another machine does not have those files.
    pub fn without_secret_files(mut self) -> Self {
        for key in self.keys.values_mut() {
            key.secret_key_file = None;
        }
        self
    }

    /// The users that the tables describe. A user who has left the config takes its keys and grants along.
    pub fn to_users(&self) -> Result<Users, UserError> {
        let mut users = Users::default();
        for (access_key, key) in &self.keys {
            let Some(user) = self.users.get(&key.user) else {
                log::warn!(
                    "access key {access_key:?} is left out: user {:?} does not exist",
                    key.user
                );
                continue;
            };
            let config = UserConfig {
                name: key.user.clone(),
                access_key: access_key.clone(),
                secret_key: key.secret_key_file.is_none().then(|| key.secret_key.clone()),
                secret_key_file: key.secret_key_file.clone(),
                may_create_buckets: user.may_create_buckets,
            };
            users.insert(config, key.secret_key.clone())?;
        }
        for name in self.users.keys().filter(|name| users.named(name).is_err()) {
            log::warn!("user {name:?} is left out: it has no key");
        }
        for (name, &access) in &self.grants {
            let (bucket, user) = name.split_once('/').unwrap_or((name, ""));
            let grant = Grant {
                bucket: bucket.into(),
                user: user.into(),
                access,
            };
            match users.grant(grant) {
                Err(gone @ UserError::NoSuchUser(_)) => log::warn!("grant {name:?} is left out: {gone}"),
                outcome => outcome?,
            }
        }
        Ok(users)
    }
}
