//! Making a config of what the caller gives, the variables and the profile, in that order.

use std::path::PathBuf;

use super::keys::Keys;
use super::profile::{Profile, variable};
use crate::s3::config::Config;
use crate::s3::error::Error;

/// The settings that a command line or a call has given, which the environment then need not have.
#[doc(hidden)]
#[derive(Default)]
pub struct Given {
    pub endpoint: Option<String>,
    /// The access key and the secret.
    pub keys: Option<(String, String)>,
    pub profile: Option<String>,
}

impl Config {
    /// Reads the settings from the `AWS_*` variables, and then from the profile in AWS's credentials and config files.
    /// It runs the profile's `credential_process`, if that is where the keys come from.
    pub fn from_environment() -> Result<Self, Error> {
        Self::from_environment_but(Given::default())
    }

    #[doc(hidden)]
    pub fn from_environment_but(given: Given) -> Result<Self, Error> {
        let heeds_key_variables = given.profile.is_none();
        let profile = Profile::load(given.profile);
        let endpoint = given.endpoint.or_else(|| profile.endpoint());
        let endpoint = endpoint.ok_or_else(|| profile.lacks("AWS_ENDPOINT_URL", "endpoint_url"))?;
        let keys = match given.keys {
            Some((access_key, secret_key)) => Keys {
                access_key,
                secret_key,
                session_token: None,
            },
            None => Keys::find(&profile, heeds_key_variables)?,
        };
        let mut config = Self::new(endpoint, keys.access_key, keys.secret_key);
        config.session_token = keys.session_token;

        let setting = |variable_name, key| variable(variable_name).or_else(|| profile.saved(key));
        if let Some(region) = variable("AWS_REGION").or_else(|| setting("AWS_DEFAULT_REGION", "region")) {
            config.region = region;
        }
        config.ca_bundle = setting("AWS_CA_BUNDLE", "ca_bundle").map(PathBuf::from);
        Ok(config)
    }
}
