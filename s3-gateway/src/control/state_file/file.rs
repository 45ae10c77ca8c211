//! The state of a running target: what its file holds, and how that lies over the config.
//!
//! Invariants:
//! - Once the options and the users have been restored, the overrides laid over the config give the running settings.
//! - A start needs no write to succeed, so that a target on a full disk still comes up.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use kantele_runtime::Helper;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::storage::PrivateFile;
use crate::config::{Options, OptionsChange};
use crate::control::error::Error;
use crate::protocol::auth::tables::{KeyEntry, Overrides, Table, UserEntry, UserTables, overlay, prune, record};
use crate::protocol::auth::{Access, Users};
use crate::state::Settings;

const VERSION: u64 = 1;
/// What the log calls the file where it overrules the config.
const WINNER: &str = "the state";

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
        })
    }

    /// Whether the state gives an access key its secret, or removes the key.
    pub fn overrules_key(&self, access_key: &str) -> bool {
        self.contents.keys.contains_key(access_key)
    }

    /// The change that the state makes to the config's options.
    pub(in crate::control) fn options_over(&self, config: &Options) -> Result<OptionsChange, Error> {
        let mut options = overlay("option", WINNER, &option_table(config), &self.contents.options);
        options.retain(|name, _| self.contents.options.contains_key(name));
        decode(&self.path, json!(options))
    }

    /// The config's users, as the state changes them.
    pub(in crate::control) async fn users_over(&mut self, config: &Users) -> Result<Users, Error> {
        let config = UserTables::of(config);
        let tables = UserTables {
            users: overlay("user", WINNER, &config.users, &self.contents.users),
            keys: overlay("access key", WINNER, &config.keys, &self.contents.keys),
            grants: overlay("grant", WINNER, &config.grants, &self.contents.grants),
        };
        let users = tables.to_users().map_err(|cause| damage(&self.path, cause))?;

        // What has been left out must not come back to life for a later user of the same name.
        let in_effect = UserTables::of(&users);
        let mut pruned = self.contents.clone();
        prune(&mut pruned.users, &in_effect.users);
        prune(&mut pruned.keys, &in_effect.keys);
        prune(&mut pruned.grants, &in_effect.grants);
        if let Err(error) = self.replace(pruned.clone()).await {
            log::warn!("{error}");
            self.contents = pruned;
        }
        Ok(users)
    }

    /// Makes a change of the settings durable.
    pub(in crate::control) async fn keep(&mut self, before: &Settings, after: &Settings) -> Result<(), Error> {
        let mut contents = self.contents.clone();
        record(
            &mut contents.options,
            &option_table(&before.options),
            &option_table(&after.options),
        );
        let before = UserTables::of(&before.users);
        let after = UserTables::of(&after.users);
        record(&mut contents.users, &before.users, &after.users);
        record(&mut contents.keys, &before.keys, &after.keys);
        record(&mut contents.grants, &before.grants, &after.grants);
        self.replace(contents).await
    }

    async fn replace(&mut self, contents: Contents) -> Result<(), Error> {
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
}

fn option_table(options: &Options) -> Table<Value> {
    let object = serde_json::to_value(options).and_then(serde_json::from_value);
    object.expect("the options are a struct of plain values")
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
