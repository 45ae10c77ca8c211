//! A profile in AWS's config and credentials files, as the parser of AWS's own SDK reads them.

use std::path::PathBuf;

use aws_runtime::env_config::EnvConfigValue;
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_runtime::env_config::section::EnvConfigSections;
use aws_runtime::env_config::source;
use aws_types::os_shim_internal::{Env, Fs};
use futures_util::FutureExt;

use crate::s3::error::Error;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// The value of an environment variable. An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// One of AWS's two files.
struct AwsFile {
    kind: EnvConfigFileKind,
    path: String,
    text: String,
}

impl AwsFile {
    /// Reads the file that the variable names, or else `~/.aws/FILE_NAME`. A missing file counts as empty.
    fn read(kind: EnvConfigFileKind, variable_name: &str, file_name: &str) -> Self {
        let path = variable(variable_name).unwrap_or_else(|| format!("~/.aws/{file_name}"));
        let real_path = match (path.strip_prefix("~/"), std::env::home_dir()) {
            (Some(below_home), Some(home)) => home.join(below_home),
            _ => PathBuf::from(&path),
        };
        let bytes = std::fs::read(real_path).unwrap_or_default();
        let text = as_the_parser_reads(String::from_utf8_lossy(&bytes).trim_start_matches(BYTE_ORDER_MARK));
        Self { kind, path, text }
    }
}

/// Rewrites what botocore takes and the parser does not: indented settings, `KEY: VALUE`, and spaces in a profile's name.
fn as_the_parser_reads(text: &str) -> String {
    let mut setting_indent = None;
    let mut lines = Vec::new();
    for line in text.replace("\r\n", "\n").split(['\r', '\n']) {
        let content = line.trim();
        let indent = line.len() - line.trim_start().len();
        lines.push(if content.is_empty() || content.starts_with(['#', ';']) {
            String::new()
        } else if setting_indent.is_some_and(|outer| indent > outer) {
            line.into()
        } else if let Some((section, _comment)) = content.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            setting_indent = None;
            match section.trim().split_once(' ') {
                Some((kind @ ("profile" | "services" | "sso-session"), name)) => {
                    format!("[{kind} {}]", identifier(name))
                }
                _ => format!("[{}]", identifier(section)),
            }
        } else {
            setting_indent = Some(indent);
            let setting = content.split_once(['=', ':']);
            setting.map_or(content.into(), |(key, value)| format!("{key}={value}"))
        });
    }
    lines.join("\n")
}

/// A section's name without the quotes and the spaces that the parser refuses.
fn identifier(name: &str) -> String {
    name.trim().trim_matches(['"', '\'']).replace(' ', "%20")
}

/// Where two files have a setting, the later one wins.
fn parse(profile: &str, files: &[&AwsFile]) -> Result<EnvConfigSections, String> {
    let texts = Vec::from_iter(files.iter().map(|file| (file.path.as_str(), file.text.as_str())));
    let mut list = EnvConfigFiles::builder();
    for file in files {
        list = list.with_file(file.kind, &file.path);
    }
    let variables = Env::from_slice(&[("AWS_PROFILE", &identifier(profile))]);
    let loaded = source::load(&variables, &Fs::from_slice(&texts), &list.build()).now_or_never();
    let source = loaded.and_then(Result::ok).expect("the texts are in memory");
    EnvConfigSections::parse(source).map_err(|mistake| mistake.to_string().replace("\n ", ""))
}

/// A mistake in the files is an error only for a caller who needs something from them.
pub struct Profile {
    name: String,
    both_files: Result<EnvConfigSections, String>,
    /// Whether the credentials file has keys, which then come before `credential_process`.
    pub has_saved_credentials: bool,
}

impl Profile {
    pub fn load(chosen: Option<String>) -> Self {
        let named = chosen
            .or_else(|| variable("AWS_DEFAULT_PROFILE"))
            .or_else(|| variable("AWS_PROFILE"));
        let name = named.clone().unwrap_or_else(|| "default".into());
        let config = AwsFile::read(EnvConfigFileKind::Config, "AWS_CONFIG_FILE", "config");
        let credentials = AwsFile::read(
            EnvConfigFileKind::Credentials,
            "AWS_SHARED_CREDENTIALS_FILE",
            "credentials",
        );

        let both_files = parse(&name, &[&config, &credentials]).and_then(|files| {
            let path = &config.path;
            if named.is_some() && files.get_profile(&identifier(&name)).is_none() {
                return Err(format!(
                    "there is no [profile {name}] in {path}, and no [{name}] in {}",
                    credentials.path
                ));
            }
            // The parser would pass over it, and so pick another endpoint.
            if let Some(section) = files.get("services").map(|name| format!("[services {name}]"))
                && !config.text.contains(&section)
            {
                return Err(format!("the profile {name:?} names {section}, which is not in {path}"));
            }
            Ok(files)
        });
        let has_keys = |file: EnvConfigSections| file.get("aws_access_key_id").is_some();
        Self {
            has_saved_credentials: parse(&name, &[&credentials]).is_ok_and(has_keys),
            name,
            both_files,
        }
    }

    /// The value that the files have for a key.
    pub fn saved(&self, key: &str) -> Option<String> {
        let value = self.both_files.as_ref().ok()?.get(key)?;
        Some(value.to_owned()).filter(|value| !value.is_empty())
    }

    /// The endpoint for S3: from its own variable, the common one, the profile's `services` section, or the profile.
    pub fn endpoint(&self) -> Option<String> {
        let wanted = EnvConfigValue::new().env("AWS_ENDPOINT_URL").profile("endpoint_url");
        let wanted = wanted.service_id("S3");
        let variables = Env::real();
        let (endpoint, _origin) = wanted.load(&variables, self.both_files.as_ref().ok())?;
        Some(endpoint.into_owned())
    }

    /// The error for a setting that is needed, and is nowhere.
    pub fn lacks(&self, variable_name: &str, key: &str) -> Error {
        let name = &self.name;
        Error::Config(match &self.both_files {
            Ok(_) => format!("set {variable_name}, or {key} in the AWS profile {name:?}"),
            Err(mistake) => mistake.clone(),
        })
    }
}
