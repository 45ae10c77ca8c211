//! A file that is being written, and gets its name only when it is whole.
//!
//! Where the file system can, a draft has no name at all, so not even `kill -9` leaves half of it. Elsewhere, as on NFS,
//! it has a hidden one. It is then locked, so that a later `sync` can tell when its writer has gone.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, linkat, openat, renameat, statat, unlinkat};
use rustix::io::Errno;

const DRAFT_PREFIX: &str = ".kantele-partial-";
/// The mode of a new file, before the umask.
const NEW_FILE_MODE: u32 = 0o666;
const OWN_DESCRIPTORS: &str = "/proc/self/fd";

/// A file without a name can be given one only through `/proc`.
static CAN_LINK_DESCRIPTORS: LazyLock<bool> = LazyLock::new(|| Path::new(OWN_DESCRIPTORS).is_dir());

pub struct Draft {
    file: File,
    folder: Arc<OwnedFd>,
    name: OsString,
    /// The name that the file has for now, which is removed if the draft is dropped.
    hidden_name: Option<String>,
    replaces_file: bool,
}

impl Draft {
    /// Begins the file `name` in a folder. If it replaces a plain file, it gets that one's permissions.
    pub fn begin(folder: Arc<OwnedFd>, name: &OsStr) -> io::Result<Self> {
        let old = statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let old = old.filter(|old| FileType::from_raw_mode(old.st_mode).is_file());
        let mode = old.map_or(NEW_FILE_MODE, |old| old.st_mode & 0o777);
        let open = |path: &str, flags| {
            let flags = flags | OFlags::WRONLY | OFlags::CLOEXEC;
            openat(&folder, path, flags, Mode::from_raw_mode(mode)).map(File::from)
        };

        let unnamed = CAN_LINK_DESCRIPTORS.then(|| open(".", OFlags::TMPFILE));
        let (file, hidden_name) = match unnamed {
            None | Some(Err(Errno::OPNOTSUPP)) => {
                let hidden_name = new_hidden_name();
                let file = open(&hidden_name, OFlags::CREATE | OFlags::EXCL)?;
                // Without locks, nobody takes the draft for abandoned either.
                let _ = file.try_lock();
                (file, Some(hidden_name))
            }
            Some(opened) => (opened?, None),
        };
        if old.is_some() {
            // This undoes the umask. Some file systems have no permissions to set.
            let _ = file.set_permissions(Permissions::from_mode(mode));
        }
        Ok(Self {
            file,
            folder,
            name: name.into(),
            hidden_name,
            replaces_file: old.is_some(),
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Whether a file is lost when this one is published. The data must then be on the disk first.
    pub fn replaces_file(&self) -> bool {
        self.replaces_file
    }

    /// Gives the file its name. A symbolic link of that name is replaced, and not followed.
    pub fn publish(mut self) -> io::Result<()> {
        if self.hidden_name.is_none() {
            match self.link_as(&self.name) {
                // Only a rename replaces.
                Err(Errno::EXIST) => {}
                outcome => return Ok(outcome?),
            }
            let hidden_name = new_hidden_name();
            self.link_as(hidden_name.as_ref())?;
            self.hidden_name = Some(hidden_name);
        }
        let hidden_name = self.hidden_name.as_ref().expect("it has one by now");
        renameat(&self.folder, hidden_name, &self.folder, &self.name)?;
        self.hidden_name = None;
        Ok(())
    }

    /// Publishes the file so that a power cut leaves the old one or the new one, and after the return the new one.
    pub fn publish_durably(self) -> io::Result<()> {
        let folder = self.folder.clone();
        self.file.sync_all()?;
        self.publish()?;
        match openat(folder, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) {
            // A folder that may be written to but not read cannot be flushed.
            Err(Errno::ACCESS) => Ok(()),
            opened => File::from(opened?).sync_all(),
        }
    }

    fn link_as(&self, name: &OsStr) -> Result<(), Errno> {
        let own_path = format!("{OWN_DESCRIPTORS}/{}", self.file.as_raw_fd());
        linkat(CWD, own_path, &self.folder, name, AtFlags::SYMLINK_FOLLOW)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(hidden_name) = &self.hidden_name {
            // If this fails, the next `sync` tries again.
            let _ = unlinkat(&self.folder, hidden_name, AtFlags::empty());
        }
    }
}

fn new_hidden_name() -> String {
    format!("{DRAFT_PREFIX}{:016x}", fastrand::u64(..))
}

pub fn is_draft_name(name: &OsStr) -> bool {
    let number = name.as_encoded_bytes().strip_prefix(DRAFT_PREFIX.as_bytes());
    number.is_some_and(|digits| digits.len() == 16 && digits.iter().all(u8::is_ascii_hexdigit))
}

/// Removes a draft whose writer has been killed. One that cannot be removed does no harm.
pub fn remove_if_abandoned(path: &Path) {
    let opened = File::options().write(true).open(path);
    if opened.is_ok_and(|file| file.try_lock().is_ok()) {
        let _ = std::fs::remove_file(path);
    }
}
