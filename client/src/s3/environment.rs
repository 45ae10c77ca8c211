//! Reading a client's settings as AWS's tools do: from variables, and then from a profile in AWS's files.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::s3::config::Config;
use crate::s3::error::Error;

const BYTE_ORDER_MARK: char = '\u{feff}';

impl Config {
    /// Reads the settings from the `AWS_*` variables, and then from the profile in AWS's credentials and config files.
    pub fn from_environment() -> Result<Self, Error> {
        Self::from_environment_but(None, None)
    }

    /// As [`Config::from_environment`], but an endpoint and a pair of keys that are given need not be there.
    #[doc(hidden)]
    pub fn from_environment_but(endpoint: Option<String>, keys: Option<(String, String)>) -> Result<Self, Error> {
        let profile = Profile::load();
        let endpoint = match endpoint.or_else(|| variable("AWS_ENDPOINT_URL_S3")) {
            Some(endpoint) => endpoint,
            None => profile.required("AWS_ENDPOINT_URL", "endpoint_url")?,
        };
        let has_own_keys = keys.is_some();
        let (access_key, secret_key) = match keys {
            Some(keys) => keys,
            None => (
                profile.required("AWS_ACCESS_KEY_ID", "aws_access_key_id")?,
                profile.required("AWS_SECRET_ACCESS_KEY", "aws_secret_access_key")?,
            ),
        };
        let mut config = Self::new(endpoint, access_key, secret_key);

        let region = variable("AWS_REGION").or_else(|| profile.setting("AWS_DEFAULT_REGION", "region"));
        if let Some(region) = region {
            config.region = region;
        }
        // A token belongs to the keys that it came with.
        config.session_token = match variable("AWS_ACCESS_KEY_ID") {
            _ if has_own_keys => None,
            Some(_) => variable("AWS_SESSION_TOKEN"),
            None => profile.saved("aws_session_token"),
        };
        config.ca_bundle = profile.setting("AWS_CA_BUNDLE", "ca_bundle").map(PathBuf::from);
        Ok(config)
    }
}

/// The value of an environment variable. An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The chosen profile's settings, from both of AWS's files.
struct Profile {
    name: String,
    settings: HashMap<String, String>,
}

impl Profile {
    fn load() -> Self {
        let name = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
        let config = read_aws_file("AWS_CONFIG_FILE", "config");
        let credentials = read_aws_file("AWS_SHARED_CREDENTIALS_FILE", "credentials");
        // Where both files have a setting, the credentials file wins.
        let mut settings = profile_settings(&config, &name);
        settings.extend(profile_settings(&credentials, &name));
        Self { name, settings }
    }

    /// The value that the files have for a key.
    fn saved(&self, key: &str) -> Option<String> {
        self.settings.get(key).cloned()
    }

    /// The value of the variable, or else the value that the files have for the key.
    fn setting(&self, variable_name: &str, key: &str) -> Option<String> {
        variable(variable_name).or_else(|| self.saved(key))
    }

    /// A [setting](Self::setting) that has no default.
    fn required(&self, variable_name: &str, key: &str) -> Result<String, Error> {
        let name = &self.name;
        self.setting(variable_name, key)
            .ok_or_else(|| Error::Config(format!("set {variable_name}, or {key} in the AWS profile {name:?}")))
    }
}

/// The text of the file that the variable names, or else of `~/.aws/FILE_NAME`. A missing file counts as empty.
fn read_aws_file(variable_name: &str, file_name: &str) -> String {
    let path = match (variable(variable_name), variable("HOME")) {
        (Some(path), _) => path,
        (None, Some(home)) => format!("{home}/.aws/{file_name}"),
        (None, None) => return String::new(),
    };
    let bytes = std::fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The profile whose section this line opens, as `[NAME]` or as `[profile NAME]`.
fn profile_opened_by(line: &str) -> Option<&str> {
    let (section, _comment) = line.strip_prefix('[')?.split_once(']')?;
    let name = section.strip_prefix("profile ").unwrap_or(section);
    Some(name.trim())
}

/// The settings of one profile in the text of a file, with their keys in lower case.
fn profile_settings(text: &str, profile: &str) -> HashMap<String, String> {
    let mut settings = HashMap::new();
    let mut is_inside_profile = false;
    for line in text.trim_start_matches(BYTE_ORDER_MARK).lines() {
        let line = line.trim();
        let is_comment = line.starts_with(['#', ';']);
        if let Some(opened) = profile_opened_by(line) {
            is_inside_profile = opened == profile;
        } else if is_inside_profile
            && !is_comment
            && let Some((key, value)) = line.split_once('=')
        {
            settings.insert(key.trim().to_ascii_lowercase(), value.trim().to_owned());
        }
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_chosen_profile_is_read() {
        let lines = [
            "\u{feff}[default]",
            "region = a",
            "[profile two] # note",
            "# region = x",
            "Region=b",
            "key = c=",
            "[three]\nregion=d",
        ];
        let text = lines.join("\r\n");
        let expected = [("region", "b"), ("key", "c=")].map(|(key, value)| (key.to_owned(), value.to_owned()));
        assert_eq!(profile_settings(&text, "two"), expected.into());
        assert_eq!(profile_settings(&text, "default")["region"], "a");
    }
}
