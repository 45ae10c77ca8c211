//! Managing what requests read as they run: the options, the users, their keys and the grants.
//!
//! Invariants:
//! - A change that fails changes nothing.
//! - Once the state has been restored, a change is in its file before any request sees it.

use std::sync::Arc;

use kantele_runtime::Device;

use super::error::Error;
use super::gateway::Gateway;
use super::state_file::StateFile;
use crate::access_log::AccessLog;
use crate::config::{Options, OptionsChange};
use crate::protocol::auth::{Grant, KeyConfig, UserConfig, UserError, Users};
use crate::protocol::time;
use crate::state::Settings;

const HOST_NAME_BYTES_MAX: usize = 253;

impl<D: Device> Gateway<D> {
    pub fn options(&self) -> Options {
        self.state.settings().options.clone()
    }

    /// Changes the options that `change` names. An access log that it names is opened anew, even if it is the same.
    pub async fn set_options(&mut self, change: OptionsChange) -> Result<(), Error> {
        let names_access_log = change.access_log.is_some();
        let mut settings = self.draft_settings();
        settings.options = settings.options.changed(change);
        settings.options.domain.make_ascii_lowercase();
        check_options(&settings.options)?;
        if settings.options.lifecycle_day_seconds != self.options().lifecycle_day_seconds {
            settings.lifecycle_day_set_ms = time::now_ms();
        }
        if names_access_log {
            settings.access_log = open_access_log(&settings.options.access_log)?;
        }
        self.publish(settings).await
    }

    /// The configs of all users, each with its first key and any secret that was given inline.
    pub fn users(&self) -> Vec<UserConfig> {
        self.state.settings().users.configs()
    }

    pub async fn add_user(&mut self, config: UserConfig) -> Result<(), Error> {
        // A script that sets each target of a cluster up alike finds the user there from the second on.
        if self.member.is_some() && self.state.settings().users.has_exactly(&config)? {
            return Ok(());
        }
        self.change_users(|users| users.add(config.clone())).await
    }

    /// Removes a user with its keys and grants. The user's buckets stay.
    pub async fn remove_user(&mut self, name: &str) -> Result<(), Error> {
        self.change_users(|users| users.remove(name)).await
    }

    /// All keys, with any secret that was given inline. Each user's stand together, from its first one.
    pub fn keys(&self) -> Vec<KeyConfig> {
        self.state.settings().users.keys()
    }

    pub async fn add_key(&mut self, key: KeyConfig) -> Result<(), Error> {
        self.change_users(|users| users.add_key(key.clone())).await
    }

    pub async fn remove_key(&mut self, access_key: &str) -> Result<(), Error> {
        self.change_users(|users| users.remove_key(access_key)).await
    }

    pub fn grants(&self) -> Vec<Grant> {
        self.state.settings().users.grants()
    }

    pub async fn add_grant(&mut self, grant: Grant) -> Result<(), Error> {
        let warning = self.warning_about(&grant);
        self.change_users(|users| users.grant(grant.clone())).await?;
        if let Some(warning) = warning {
            log::warn!("{warning}");
        }
        Ok(())
    }

    pub async fn remove_grant(&mut self, bucket: &str, user: &str) -> Result<(), Error> {
        self.change_users(|users| users.revoke(bucket, user)).await
    }

    /// Lays the state's options over the config's. They come before the store, whose sweeps go by them.
    pub async fn restore_options(&mut self, file: &StateFile) -> Result<(), Error> {
        let change = file.options_over(&self.options())?;
        self.set_options(change).await
    }

    /// Lays the state's users, keys and grants over the config's. From here on, every change is kept in the file.
    pub async fn restore_users(&mut self, mut file: StateFile) -> Result<(), Error> {
        let mut settings = self.draft_settings();
        settings.users = Arc::new(file.users_over(&settings.users).await?);
        self.state.replace_settings(settings);
        self.state_file = Some(file);
        Ok(())
    }

    async fn change_users(&mut self, change: impl Fn(&mut Users) -> Result<(), UserError>) -> Result<(), Error> {
        if let Some(member) = &self.member {
            return member.change_users(change).await;
        }
        let mut settings = self.draft_settings();
        change(Arc::make_mut(&mut settings.users))?;
        self.publish(settings).await
    }

    async fn publish(&mut self, mut settings: Settings) -> Result<(), Error> {
        if let Some(file) = &mut self.state_file {
            file.keep(&self.state.settings(), &settings).await?;
        }
        if self.member.is_some() {
            // The catalog may have moved on while the file was written.
            let latest = self.state.settings();
            settings.users = latest.users.clone();
            settings.cluster = latest.cluster.clone();
        }
        self.state.replace_settings(settings);
        Ok(())
    }
}

fn check_options(options: &Options) -> Result<(), Error> {
    let refuse = |rule| Err(Error::BadOption(rule));
    if !is_plain_name(&options.domain) || options.domain.starts_with('.') {
        return refuse("domain must be a host name, without a scheme or a port");
    }
    if !is_plain_name(&options.region) {
        return refuse("region may have letters, digits, hyphens, underscores and dots");
    }
    if options.connection_memory_mib < 16 {
        return refuse("connection_memory_mib must be at least 16");
    }
    if options.idle_timeout_seconds == 0 {
        return refuse("idle_timeout_seconds must be at least 1");
    }
    if options.upload_expiry_seconds == 0 {
        return refuse("upload_expiry_seconds must be at least 1");
    }
    // A bucket goes back to real days at a restart. After longer ones, its objects would expire before the time announced.
    if !(1..=86_400).contains(&options.lifecycle_day_seconds) {
        return refuse("lifecycle_day_seconds must be from 1 to 86400");
    }
    Ok(())
}

/// Whether a text has the length and the characters that a host name may have. It may be empty.
fn is_plain_name(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    text.len() <= HOST_NAME_BYTES_MAX && text.bytes().all(is_allowed)
}

/// An empty path stands for no log.
fn open_access_log(path: &str) -> Result<Option<Arc<AccessLog>>, Error> {
    if path.is_empty() {
        return Ok(None);
    }
    match AccessLog::open(path) {
        Ok(log) => Ok(Some(log)),
        Err(cause) => Err(Error::AccessLog(path.into(), cause)),
    }
}
