//! Opening and locking a local device, and finding its shape.

use std::fs::{File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use crate::config::{Access, DeviceConfig, Location};

/// The alignment that is asked of direct I/O on a file. It suits every common file system.
const DIRECT_FILE_BLOCK_BYTES: u32 = 4096;

pub struct LocalFile {
    pub file: File,
    pub block_bytes: u32,
    /// The size at the time of opening.
    pub bytes: u64,
    /// Where I/O must end. A block device has its size, and a file may grow as far as an offset can go.
    pub end: u64,
}

impl LocalFile {
    pub fn open(path: &Path, config: &DeviceConfig) -> io::Result<Self> {
        let mut file = open_as_configured(path, config)?;
        lock(&file, config.access)?;
        let is_block_device = file.metadata()?.file_type().is_block_device();
        let block_bytes = if is_block_device {
            rustix::fs::ioctl_blksszget(&file)?
        } else if config.direct {
            DIRECT_FILE_BLOCK_BYTES
        } else {
            1
        };
        let bytes = file.seek(SeekFrom::End(0))?;
        let end = if is_block_device {
            bytes
        } else {
            i64::MAX.cast_unsigned()
        };
        Ok(Self {
            file,
            block_bytes,
            bytes,
            end,
        })
    }
}

fn open_as_configured(path: &Path, config: &DeviceConfig) -> io::Result<File> {
    let writes = config.access != Access::Read;
    let is_file = matches!(config.location, Location::File(_));
    let mut flags = 0;
    if config.direct {
        flags |= libc::O_DIRECT;
    }
    // On a block device this also shuts out mounts, which take no lock.
    if config.access == Access::Exclusive && !is_file {
        flags |= libc::O_EXCL;
    }
    File::options()
        .read(true)
        .write(writes)
        .create(writes && is_file)
        .custom_flags(flags)
        .open(path)
}

fn lock(file: &File, access: Access) -> io::Result<()> {
    let locked = match access {
        Access::Exclusive => file.try_lock(),
        Access::Read | Access::Write => file.try_lock_shared(),
    };
    match locked {
        Err(TryLockError::WouldBlock) => Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            "another client has it, and one of the two wants it alone",
        )),
        // A file system that has no locks is used without them.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(()),
    }
}
