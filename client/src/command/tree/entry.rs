//! One file or object of a tree.

use std::fs::Metadata;
use std::time::{SystemTime, UNIX_EPOCH};

/// What tells one version of a file or an object from another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub bytes: u64,
    pub modified: SystemTime,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self {
            bytes: file.len(),
            modified: file.modified().unwrap_or(UNIX_EPOCH),
        }
    }
}

pub struct Entry {
    /// The path or the key, from the tree's root. A folder's ends with a slash, and the root's is empty.
    pub name: String,
    pub found: Found,
}

pub enum Found {
    /// An object, or a plain file, whose ETag is empty.
    Data { stamp: Stamp, etag: String },
    /// Something that cannot be copied, with the reason. Nothing is known of what lies below it.
    Obstacle(anyhow::Error),
    /// A file that a download has not finished.
    Draft,
}

impl Entry {
    pub fn is_obstacle(&self) -> bool {
        matches!(self.found, Found::Obstacle(_))
    }

    /// Whether this is an object that only stands for a folder.
    pub fn is_folder_marker(&self) -> bool {
        let is_empty = matches!(&self.found, Found::Data { stamp, .. } if stamp.bytes == 0);
        is_empty && (self.name.is_empty() || self.name.ends_with('/'))
    }
}
