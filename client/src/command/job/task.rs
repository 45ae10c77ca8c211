//! What a job does to one file or object.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::output::Step;
use crate::place::Object;
use crate::tree::Stamp;

/// What a job's sources are, and what becomes of them.
#[derive(Clone, Copy, Default)]
pub struct Sources {
    pub is_one_file: bool,
    pub are_removed: bool,
}

impl Sources {
    pub const ONE_FILE: Self = Self {
        is_one_file: true,
        are_removed: false,
    };
}

pub struct Upload {
    pub path: PathBuf,
    pub object: Object,
    /// The file as the planner saw it. A block device has none.
    pub stamp: Option<Stamp>,
}

/// Where a download goes.
pub enum LocalFile {
    /// A path from the command line.
    Named(PathBuf),
    /// A file in the destination folder. Its name comes from a key, and cannot be trusted.
    InFolder {
        root: Arc<Path>,
        name: String,
        stamp: Stamp,
    },
}

pub struct Download {
    pub object: Object,
    pub file: LocalFile,
}

/// A copy from one object to another, which the server makes.
pub struct ServerCopy {
    pub from: Object,
    pub to: Object,
    pub bytes: u64,
    /// The version that `mv` may delete afterwards.
    pub etag: String,
}

pub struct Delete {
    pub object: Object,
    pub bytes: u64,
}

impl Upload {
    /// The size, if it is known beforehand.
    pub fn bytes(&self) -> Option<u64> {
        self.stamp.map(|stamp| stamp.bytes)
    }

    pub fn step(&self) -> Step {
        Step::copy("upload", self.path.display(), &self.object, self.bytes().unwrap_or(0))
    }
}

impl Download {
    /// The size, if it is known beforehand.
    pub fn bytes(&self) -> Option<u64> {
        match &self.file {
            LocalFile::Named(_) => None,
            LocalFile::InFolder { stamp, .. } => Some(stamp.bytes),
        }
    }

    pub fn step(&self) -> Step {
        let path = match &self.file {
            LocalFile::Named(path) => path.clone(),
            LocalFile::InFolder { root, name, .. } => root.join(name),
        };
        Step::copy("download", &self.object, path.display(), self.bytes().unwrap_or(0))
    }
}

impl ServerCopy {
    pub fn step(&self) -> Step {
        Step::copy("copy", &self.from, &self.to, self.bytes)
    }
}

impl Delete {
    pub fn step(&self) -> Step {
        Step::delete(&self.object, self.bytes)
    }
}
