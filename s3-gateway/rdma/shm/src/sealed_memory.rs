//! Memory that a server can take without risk.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use gusli_wire::SharedMemory;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

/// A memfd whose size cannot change.
pub(crate) fn sealed_file(bytes: usize) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("kantele-s3", flags)?);
    file.set_len(bytes as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Zeroed memory that cannot shrink. Whoever touches a page first pays for it, so touch a window before offering it.
pub struct SealedMemory {
    file: File,
    mapping: SharedMemory,
}

impl SealedMemory {
    pub fn new(bytes: usize) -> io::Result<Self> {
        // An empty file cannot be mapped.
        let bytes = bytes.max(1);
        let file = sealed_file(bytes)?;
        let mapping = SharedMemory::map(file.as_fd(), bytes)?;
        Ok(Self { file, mapping })
    }

    pub fn start(&self) -> *mut u8 {
        self.mapping.span(0, 0)
    }
}

impl AsFd for SealedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
