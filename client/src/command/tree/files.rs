//! The files in a folder and its subfolders, in the order in which S3 would list them.

use std::cmp::Ordering;
use std::path::Path;

use anyhow::anyhow;
use walkdir::{DirEntry, WalkDir};

use super::entry::{Entry, Found, Stamp};
use crate::local::is_draft_name;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Links {
    Follow,
    /// A link to a folder is an obstacle, since removing what it holds would reach outside the tree.
    FollowToFiles,
    Skip,
}

pub fn files(root: &Path, links: Links) -> impl Iterator<Item = Entry> + use<> {
    let walk = WalkDir::new(root).follow_links(links == Links::Follow).sort_by(as_keys);
    let root = root.to_owned();
    walk.into_iter().filter_map(move |step| match step {
        Ok(file) if file.file_type().is_dir() || file.depth() == 0 => None,
        Ok(file) if file.path_is_symlink() && links == Links::Skip => None,
        Ok(file) => Some(entry_of(&root, &file)),
        Err(error) => Some(obstacle_of(&root, &error)),
    })
}

/// A folder sorts as its name with a slash, since that is how the keys of its files go on.
fn as_keys(left: &DirEntry, right: &DirEntry) -> Ordering {
    fn key_of(file: &DirEntry) -> impl Iterator<Item = u8> {
        let is_folder = file.file_type().is_dir() || (file.path_is_symlink() && file.path().is_dir());
        // The paths differ only in their names, which are slower to get at.
        let path = file.path().as_os_str().as_encoded_bytes();
        path.iter().copied().chain(is_folder.then_some(b'/'))
    }
    key_of(left).cmp(key_of(right))
}

fn below<'a>(root: &Path, path: &'a Path) -> &'a Path {
    path.strip_prefix(root).expect("the walk starts at the root")
}

fn entry_of(root: &Path, file: &DirEntry) -> Entry {
    let name = below(root, file.path());
    let found = match file.path().metadata() {
        Err(cause) => Found::Obstacle(anyhow!("cannot read it: {cause}")),
        Ok(metadata) if metadata.is_dir() => Found::Obstacle(anyhow!("it is a symbolic link to a folder")),
        Ok(_) if name.to_str().is_none() => Found::Obstacle(anyhow!("its name is not UTF-8, as a key must be")),
        Ok(metadata) if !metadata.is_file() => Found::Obstacle(anyhow!("it is not a plain file")),
        Ok(_) if is_draft_name(file.file_name()) => Found::Draft,
        Ok(metadata) => Found::Data {
            stamp: Stamp::of(&metadata),
            etag: String::new(),
        },
    };
    let name = name.to_string_lossy().into();
    Entry { name, found }
}

fn obstacle_of(root: &Path, error: &walkdir::Error) -> Entry {
    // Without a path, the whole tree is in doubt.
    let path = error.path().unwrap_or(root);
    let mut name = below(root, path).to_string_lossy().into_owned();
    if path.is_dir() && !name.is_empty() {
        name.push('/');
    }
    let reason = match error.io_error() {
        Some(cause) => anyhow!("cannot read it: {cause}"),
        None => anyhow!("it is a symbolic link to a folder that holds it"),
    };
    let found = Found::Obstacle(reason);
    Entry { name, found }
}
