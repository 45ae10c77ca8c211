//! Finding the file behind a span of this process's memory, so that the span can be handed to a target.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{OFlags, SealFlags, fcntl_get_seals, makedev};

use crate::s3::error::Error;

const TMPFS_MAGIC: u64 = 0x0102_1994;

/// The part of a file in memory that some span of addresses shows.
#[derive(Clone, Debug)]
pub struct SharedFile {
    file: Arc<File>,
    pub(super) offset: u64,
    pub(super) can_shrink: bool,
}

/// A line of `/proc/self/maps`.
struct Mapping<'a> {
    addresses: Range<usize>,
    permissions: &'a str,
    file_offset: u64,
    device: u64,
    inode: u64,
    path: &'a str,
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.splitn(6, ' ');
        let (start, end) = words.next()?.split_once('-')?;
        let permissions = words.next()?;
        let file_offset = words.next()?;
        let (major, minor) = words.next()?.split_once(':')?;
        Some(Self {
            addresses: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            permissions,
            file_offset: u64::from_str_radix(file_offset, 16).ok()?,
            device: makedev(
                u32::from_str_radix(major, 16).ok()?,
                u32::from_str_radix(minor, 16).ok()?,
            ),
            inode: words.next()?.parse().ok()?,
            path: words.next().unwrap_or_default().trim_start(),
        })
    }

    fn offset_of(&self, address: usize) -> u64 {
        self.file_offset + (address - self.addresses.start) as u64
    }

    /// Whether the next line is of the same mapping, which calls such as `mlock` split.
    fn is_continued_by(&self, next: &Self) -> bool {
        let is_same_file = (next.device, next.inode) == (self.device, self.inode);
        let end = self.addresses.end;
        let follows = next.addresses.start == end && next.file_offset == self.offset_of(end);
        is_same_file && follows && next.permissions == self.permissions
    }

    fn is_of(&self, metadata: &Metadata) -> bool {
        metadata.is_file() && (metadata.dev(), metadata.ino()) == (self.device, self.inode)
    }

    /// Opens the mapping's file if the path leads to it. Any other file is only looked at, which has no effects.
    fn open_at(&self, path: &Path) -> Option<File> {
        let only_look = OFlags::PATH.bits().cast_signed();
        let handle = OpenOptions::new().read(true).custom_flags(only_look).open(path).ok()?;
        if !self.is_of(&handle.metadata().ok()?) {
            return None;
        }
        let same_file = format!("/proc/self/fd/{}", handle.as_raw_fd());
        OpenOptions::new().read(true).write(true).open(same_file).ok()
    }

    /// Opens the file by its name, through a descriptor that the process has, or with privilege through the mapping.
    fn open(&self) -> Option<File> {
        let descriptors = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let Range { start, end } = self.addresses;
        let mut paths = std::iter::once(PathBuf::from(self.path))
            .chain(descriptors.map(|entry| entry.path()))
            .chain([format!("/proc/self/map_files/{start:x}-{end:x}").into()]);
        paths.find_map(|path| self.open_at(&path))
    }
}

impl SharedFile {
    /// Finds the file that a span of this process's memory shows: one on tmpfs, such as `/dev/shm`, or a memfd.
    /// The error says why the span cannot be shared.
    pub fn behind(start: *const u8, bytes: usize) -> Result<Self, Error> {
        let refuse = |reason: &str| Error::Config(reason.into());
        let maps = std::fs::read("/proc/self/maps").map_err(Error::system("read the process's memory map"))?;
        let maps = String::from_utf8_lossy(&maps);
        let mut mappings = maps.lines().filter_map(Mapping::parse);
        let first = mappings.find(|mapping| mapping.addresses.contains(&start.addr()));
        let Some(first) = first.filter(|first| first.permissions == "rw-s") else {
            return Err(refuse("the memory is private to this process"));
        };

        let end = start.addr().saturating_add(bytes);
        let mut later: Option<Mapping<'_>> = None;
        while later.as_ref().unwrap_or(&first).addresses.end < end {
            let last = later.as_ref().unwrap_or(&first);
            let next = mappings.next().filter(|next| last.is_continued_by(next));
            later = Some(next.ok_or_else(|| refuse("the memory is not one mapping of one file"))?);
        }

        let file = first.open();
        let file =
            file.ok_or_else(|| refuse("the memory's file has no name, and the process has no descriptor of it"))?;
        if !rustix::fs::fstatfs(&file).is_ok_and(|system| u64::try_from(system.f_type) == Ok(TMPFS_MAGIC)) {
            return Err(refuse(
                "the memory's file is not on tmpfs, nor a memfd of ordinary pages",
            ));
        }
        Ok(Self::new(file, first.offset_of(start.addr())))
    }

    fn new(file: File, offset: u64) -> Self {
        Self {
            can_shrink: !fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)),
            file: Arc::new(file),
            offset,
        }
    }

    /// The start of a file that the caller has open.
    #[doc(hidden)]
    pub fn at_start_of(file: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self::new(file.try_clone_to_owned()?.into(), 0))
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Fails if the file no longer has so many bytes behind the offset. Touching those would end the process.
    pub(super) fn check_holds(&self, bytes: usize) -> Result<(), Error> {
        let metadata = self
            .file
            .metadata()
            .map_err(Error::system("find the size of a pool's file"))?;
        if metadata.len() < self.offset + bytes as u64 {
            return Err(Error::PoolShrunk);
        }
        Ok(())
    }
}
