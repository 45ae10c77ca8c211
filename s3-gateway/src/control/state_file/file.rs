//! The state of a running target: what its file holds, and the config that it lies over.
//!
//! Invariants:
//! - Once the options and the users have been restored, the overrides laid over the config give the running settings.
//! - A start never writes, so that a target on a full disk still comes up.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use kantele_runtime::Helper;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::entries::{KeyEntry, UserEntry, UserTables, option_table};
use super::storage::PrivateFile;
use super::table::{Overrides, Table, overlay, record};
use crate::config::{Options, OptionsChange};
use crate::control::error::Error;
use crate::protocol::auth::{Access, Users};
use crate::state::Settings;

const VERSION: u64 = 1;

/// What the file holds.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
struct Contents {
    version: u64,
    options: Overrides<Value>,
    users: Overrides<UserEntry>,
    keys: Overrides<KeyEntry>,
    grants: Overrides<Access>,
}

pub struct StateFile {
    path: PathBuf,
    file: Arc<PrivateFile>,
    contents: Contents,
    config_options: Table<Value>,
    config_users: UserTables,
}

impl StateFile {
    /// Takes the file for this process. `read` then gives its JSON, or `None` if there is no file yet.
    pub fn open(path: &Path, read: impl FnOnce(&Path) -> Result<Option<Value>, String>) -> Result<Self, Error> {
        let file = PrivateFile::claim(path).map_err(|cause| Error::StateFile(path.into(), cause))?;
        let json = read(path).map_err(Error::BadState)?;
        let json = json.unwrap_or_else(|| json!({"version": VERSION}));
        if json["version"] != VERSION {
            let reason = format!("its \"version\" is not {VERSION}: it is another kind of file, or a later release's");
            return Err(damage(path, reason));
        }
        Ok(Self {
            path: path.into(),
            file: Arc::new(file),
            contents: decode(path, json)?,
            config_options: Table::new(),
            config_users: UserTables::default(),
        })
    }

    /// The change that the state makes to the config's options.
    pub(in crate::control) fn options_over(&mut self, config: &Options) -> Result<OptionsChange, Error> {
        self.config_options = option_table(config);
        let mut options = overlay("option", &self.config_options, &self.contents.options);
        options.retain(|name, _| self.contents.options.contains_key(name));
        decode(&self.path, json!(options))
    }

    /// The config's users, as the state changes them.
    pub(in crate::control) fn users_over(&mut self, config: &Users) -> Result<Users, Error> {
        self.config_users = UserTables::of(config);
        let tables = UserTables {
            users: overlay("user", &self.config_users.users, &self.contents.users),
            keys: overlay("access key", &self.config_users.keys, &self.contents.keys),
            grants: overlay("grant", &self.config_users.grants, &self.contents.grants),
        };
        let users = tables.to_users().map_err(|cause| damage(&self.path, cause))?;
        // What has been left out must not come back to life for a later user of the same name.
        self.contents = self.with_user_change(&tables, &UserTables::of(&users));
        Ok(users)
    }

    /// Makes a change of the settings durable.
    pub(in crate::control) async fn keep(&mut self, before: &Settings, after: &Settings) -> Result<(), Error> {
        let mut contents = self.with_user_change(&UserTables::of(&before.users), &UserTables::of(&after.users));
        let options_before = option_table(&before.options);
        let options_after = option_table(&after.options);
        record(
            &mut contents.options,
            &self.config_options,
            &options_before,
            &options_after,
        );
        if contents == self.contents {
            return Ok(());
        }

        let file = self.file.clone();
        let write = move || -> std::io::Result<Contents> {
            let text = serde_json::to_string_pretty(&contents)? + "\n";
            file.replace(text.as_bytes())?;
            Ok(contents)
        };
        let failure = |cause| Error::StateFile(self.path.clone(), cause);
        let helper = Helper::new("state").map_err(failure)?;
        self.contents = helper.run(write).await.map_err(failure)?;
        Ok(())
    }

    fn with_user_change(&self, before: &UserTables, after: &UserTables) -> Contents {
        let config = &self.config_users;
        let mut contents = self.contents.clone();
        record(&mut contents.users, &config.users, &before.users, &after.users);
        record(&mut contents.keys, &config.keys, &before.keys, &after.keys);
        record(&mut contents.grants, &config.grants, &before.grants, &after.grants);
        contents
    }
}

fn damage(path: &Path, reason: impl ToString) -> Error {
    Error::StateFile(path.into(), std::io::Error::other(reason.to_string()))
}

/// The error names the place alone, since serde's own words quote the value, which may be a secret.
fn decode<T: DeserializeOwned>(path: &Path, json: Value) -> Result<T, Error> {
    serde_path_to_error::deserialize(json).map_err(|error| {
        let place = error.path().to_string();
        damage(
            path,
            format!("the entry {place:?} is unknown, incomplete or of the wrong type"),
        )
    })
}
