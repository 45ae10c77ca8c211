//! Making files in a folder, under names that come from keys.
//!
//! Invariant: nothing is written outside the folder. No name has a part `..`, and no symbolic link in the folder is followed.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, bail, ensure};
use rustix::fs::{Mode, OFlags, mkdirat, openat, syncfs};
use rustix::io::Errno;

use super::draft::{Draft, is_draft_name};

/// The mode of a new folder, before the umask.
const NEW_FOLDER_MODE: Mode = Mode::from_raw_mode(0o777);

/// The file systems that a job has written to. One flush of each is far cheaper than one of each small file.
#[derive(Default)]
pub struct FileSystems(Mutex<HashMap<u64, Arc<File>>>);

impl FileSystems {
    fn note(&self, folder: &OwnedFd) -> io::Result<()> {
        let folder = File::from(folder.try_clone()?);
        let device = folder.metadata()?.dev();
        self.0.lock().unwrap().entry(device).or_insert_with(|| Arc::new(folder));
        Ok(())
    }

    /// Returns when all that has been written to them is on the disk.
    pub fn flush(&self) -> anyhow::Result<()> {
        let folders = Vec::from_iter(self.0.lock().unwrap().values().cloned());
        for folder in folders {
            syncfs(folder).context("cannot write the files to the disk")?;
        }
        Ok(())
    }
}

/// One thread's way into destination folders. It keeps the last subfolder open, since keys come in order.
pub struct Folder<'a> {
    file_systems: &'a FileSystems,
    last: Option<Subfolder>,
}

struct Subfolder {
    root: PathBuf,
    name: String,
    descriptor: Arc<OwnedFd>,
}

impl<'a> Folder<'a> {
    pub fn new(file_systems: &'a FileSystems) -> Self {
        Self {
            file_systems,
            last: None,
        }
    }

    /// Refuses a name that would lead out of its folder, or to the same file as another name.
    pub fn check_name(name: &str) -> anyhow::Result<()> {
        let is_plain = |part: &str| !matches!(part, "" | "." | "..");
        ensure!(
            name.split('/').all(is_plain),
            "no file in the destination can have this key, since a part of it is empty, \".\" or \"..\""
        );
        let is_draft = Path::new(name).file_name().is_some_and(is_draft_name);
        ensure!(
            !is_draft,
            "a file of this name would be taken for an unfinished download"
        );
        Ok(())
    }

    /// Begins the file `name` below `root`, and makes the folders that it needs.
    pub fn begin(&mut self, root: &Path, name: &str) -> anyhow::Result<Draft> {
        Self::check_name(name)?;
        let (subfolder, file_name) = name.rsplit_once('/').unwrap_or(("", name));
        let last = match self.last.take() {
            Some(last) if last.name == subfolder && last.root == root => last,
            _ => self.enter(root, subfolder)?,
        };
        let descriptor = self.last.insert(last).descriptor.clone();
        Draft::begin(descriptor, file_name.as_ref()).context("cannot make the file")
    }

    fn enter(&self, root: &Path, subfolder: &str) -> anyhow::Result<Subfolder> {
        let opened = std::fs::create_dir_all(root).and_then(|()| File::open(root));
        let mut descriptor = OwnedFd::from(opened.with_context(|| format!("cannot make the folder {root:?}"))?);
        for part in subfolder.split_terminator('/') {
            descriptor = enter_child(&descriptor, part)?;
        }
        self.file_systems.note(&descriptor)?;
        Ok(Subfolder {
            root: root.into(),
            name: subfolder.into(),
            descriptor: Arc::new(descriptor),
        })
    }
}

fn enter_child(parent: &OwnedFd, name: &str) -> anyhow::Result<OwnedFd> {
    match mkdirat(parent, name, NEW_FOLDER_MODE) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(cause) => return Err(io::Error::from(cause)).with_context(|| format!("cannot make the folder {name:?}")),
    }
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    match openat(parent, name, flags, Mode::empty()) {
        Err(Errno::NOTDIR | Errno::LOOP) => {
            bail!("{name:?} is a file or a symbolic link, and would have to be a folder")
        }
        opened => opened.with_context(|| format!("cannot open the folder {name:?}")),
    }
}
