//! What an argument names: a file, an object, an export, or a standard stream.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

/// An object, or the prefix of some.
#[derive(Clone, PartialEq, Eq)]
pub struct Object {
    pub bucket: String,
    pub key: String,
}

impl Object {
    /// Parses `BUCKET/KEY`, with or without `s3://` before it.
    pub fn parse(text: &str) -> Self {
        let rest = text.strip_prefix("s3://").unwrap_or(text);
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        Self {
            bucket: bucket.into(),
            key: key.into(),
        }
    }

    /// Whether the key is written as a folder's: it is empty, or ends with a slash.
    pub fn is_folder(&self) -> bool {
        self.key.is_empty() || self.key.ends_with('/')
    }

    /// The key of `name` in the folder that this key names, whether or not it is written as one.
    pub fn child(&self, name: &str) -> Self {
        let slash = if self.is_folder() { "" } else { "/" };
        Self {
            bucket: self.bucket.clone(),
            key: format!("{}{slash}{name}", self.key),
        }
    }

    /// The rest of the other's key, if that starts with this one.
    pub fn name_of<'a>(&self, other: &'a Self) -> Option<&'a str> {
        other
            .key
            .strip_prefix(&self.key)
            .filter(|_| other.bucket == self.bucket)
    }

    /// Refuses the name of a whole bucket.
    pub fn require_key(&self) -> anyhow::Result<()> {
        ensure!(
            !self.key.is_empty(),
            "an object needs a bucket and a key; for all of {self}, add -r"
        );
        Ok(())
    }
}

impl Display for Object {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "s3://{}/{}", self.bucket, self.key)
    }
}

#[derive(Clone)]
pub enum Place {
    File(PathBuf),
    Object(Object),
    Export {
        id: String,
    },
    /// Standard input or output.
    Standard,
}

impl Place {
    pub fn parse(argument: &Path) -> anyhow::Result<Self> {
        let text = argument.to_string_lossy();
        if let Some(id) = text.strip_prefix("gusli://") {
            return Ok(Self::Export { id: id.into() });
        }
        if text.starts_with("s3://") {
            let text = argument.to_str().with_context(|| format!("{text} is not UTF-8"))?;
            return Ok(Self::Object(Object::parse(text)));
        }
        Ok(if text == "-" {
            Self::Standard
        } else {
            Self::File(argument.into())
        })
    }

    /// The last part of the path or the key, or for all of a bucket its name.
    pub fn own_name(&self) -> anyhow::Result<&str> {
        let name = match self {
            Self::File(path) => path.file_name().and_then(|name| name.to_str()),
            Self::Object(Object { bucket, key }) if key.is_empty() => Some(bucket.as_str()),
            Self::Object(object) => object.key.trim_end_matches('/').rsplit('/').next(),
            Self::Export { .. } | Self::Standard => None,
        };
        let name = name.filter(|name| !matches!(*name, "" | "." | ".."));
        name.with_context(|| format!("{self} has no name that can be used; give its destination in full"))
    }

    /// Whether this can only mean a folder, so that a source goes into it under the source's own name.
    pub fn is_folder(&self) -> bool {
        match self {
            Self::File(path) => path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/"),
            Self::Object(object) => object.is_folder(),
            Self::Export { .. } | Self::Standard => false,
        }
    }

    /// The place of `name` in this folder.
    pub fn child(&self, name: &str) -> Self {
        match self {
            Self::File(path) => Self::File(path.join(name)),
            Self::Object(object) => Self::Object(object.child(name)),
            Self::Export { .. } | Self::Standard => self.clone(),
        }
    }
}

impl Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(out),
            Self::Object(object) => object.fmt(out),
            Self::Export { id } => write!(out, "gusli://{id}"),
            Self::Standard => out.write_str("-"),
        }
    }
}
