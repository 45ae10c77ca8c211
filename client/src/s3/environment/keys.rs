//! Finding the keys that sign requests.

use std::process::{Command, Stdio};

use serde::Deserialize;

use super::profile::{Profile, variable};
use crate::s3::error::Error;

/// The names are those in the output of a `credential_process`.
#[derive(Deserialize)]
pub struct Keys {
    #[serde(rename = "AccessKeyId")]
    pub access_key: String,
    #[serde(rename = "SecretAccessKey")]
    pub secret_key: String,
    #[serde(rename = "SessionToken")]
    pub session_token: Option<String>,
}

impl Keys {
    /// `heeds_variables` is false for a profile that has been chosen by name, whose keys then come first.
    pub fn find(profile: &Profile, heeds_variables: bool) -> Result<Self, Error> {
        let from_variable = |name| variable(name).filter(|_| heeds_variables);
        let has_variables = from_variable("AWS_ACCESS_KEY_ID").is_some();
        if !has_variables
            && !profile.has_saved_credentials
            && let Some(command) = profile.saved("credential_process")
        {
            return Self::from_process(&command).map_err(|cause| Error::Config(format!("credential_process: {cause}")));
        }

        let required = |variable_name, key| {
            let value = from_variable(variable_name).or_else(|| profile.saved(key));
            value.ok_or_else(|| profile.lacks(variable_name, key))
        };
        Ok(Self {
            access_key: required("AWS_ACCESS_KEY_ID", "aws_access_key_id")?,
            secret_key: required("AWS_SECRET_ACCESS_KEY", "aws_secret_access_key")?,
            // A token belongs to the keys that it came with.
            session_token: if has_variables {
                variable("AWS_SESSION_TOKEN")
            } else {
                profile.saved("aws_session_token")
            },
        })
    }

    /// No error quotes the command's arguments or its output, since both can hold secrets.
    fn from_process(command: &str) -> Result<Self, String> {
        let words = shell_words::split(command).map_err(|mistake| mistake.to_string())?;
        let (program, arguments) = words.split_first().ok_or("it names no program")?;
        // Its input is empty, since ours may be the data of a copy. It can still ask on the terminal.
        let finished = Command::new(program).args(arguments).stderr(Stdio::inherit()).output();
        let finished = finished.map_err(|cause| format!("cannot run {program:?}: {cause}"))?;
        if !finished.status.success() {
            return Err(format!("{program:?} has failed, with {}", finished.status));
        }
        serde_json::from_slice(&finished.stdout)
            .map_err(|_| format!("{program:?} has not printed JSON with AccessKeyId and SecretAccessKey"))
    }
}
