//! Finding the very file that a client has mapped. Its name proves nothing: another process may have taken it over.

use std::fs::{File, Metadata, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use gusli_wire::Registration;

use super::refusal::MemoryRefused;
use crate::peer::Peer;

/// What tells a file from every other, whatever its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
        }
    }
}

/// A line of `/proc/PID/maps` that shows a writable, shared mapping.
struct MapsLine {
    start: u64,
    end: u64,
    file_offset: u64,
    file: FileId,
}

impl MapsLine {
    /// Reads a line, or returns `None` unless it shows a writable, shared mapping of the file at `path`.
    fn parse(line: &str, path: &str) -> Option<Self> {
        let line = line.strip_suffix(" (deleted)").unwrap_or(line);
        let words: Vec<&str> = line.strip_suffix(path)?.split_whitespace().collect();
        let [addresses, "rw-s", file_offset, device, inode] = words[..] else {
            return None;
        };
        let (start, end) = addresses.split_once('-')?;
        let (major, minor) = device.split_once(':')?;
        let major = u32::from_str_radix(major, 16).ok()?;
        let minor = u32::from_str_radix(minor, 16).ok()?;
        Some(Self {
            start: u64::from_str_radix(start, 16).ok()?,
            end: u64::from_str_radix(end, 16).ok()?,
            file_offset: u64::from_str_radix(file_offset, 16).ok()?,
            file: FileId {
                device: libc::makedev(major, minor),
                inode: inode.parse().ok()?,
            },
        })
    }
}

/// A client's writable, shared mapping that starts at the start of its file.
/// It can take several lines of the memory map, since `mlock` and the like split a mapping.
#[derive(Debug, PartialEq, Eq)]
struct Area {
    start: u64,
    /// The end of the first line, by which the kernel names the mapping in `map_files`.
    first_end: u64,
    /// The end of the last line.
    end: u64,
    file: FileId,
}

impl Area {
    fn bytes(&self) -> u64 {
        self.end - self.start
    }

    fn is_continued_by(&self, line: &MapsLine) -> bool {
        line.file == self.file && line.start == self.end && line.file_offset == self.bytes()
    }
}

/// The areas in which a process's memory map shows a file that has, or had, this path.
fn areas_of(maps: &str, path: &str) -> Vec<Area> {
    let mut areas: Vec<Area> = Vec::new();
    for line in maps.lines().filter_map(|line| MapsLine::parse(line, path)) {
        if line.file_offset == 0 {
            areas.push(Area {
                start: line.start,
                first_end: line.end,
                end: line.end,
                file: line.file,
            });
        } else if let Some(last) = areas.last_mut()
            && last.is_continued_by(&line)
        {
            last.end = line.end;
        }
    }
    areas
}

/// Opens the file at `path` for writing, if it is a plain file and the one that is wanted.
fn open_if(path: &str, flags: i32, is_wanted: impl Fn(FileId) -> bool) -> Option<File> {
    // The file is looked at before it is opened for writing, which has effects on some kinds of file.
    let handle = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_PATH | flags)
        .open(path)
        .ok()?;
    let metadata = handle.metadata().ok()?;
    if !metadata.is_file() || !is_wanted(FileId::of(&metadata)) {
        return None;
    }
    let same_file = format!("/proc/self/fd/{}", handle.as_raw_fd());
    OpenOptions::new().read(true).write(true).open(same_file).ok()
}

/// Whether this process may open a client's file after its name has gone.
/// That means following a link in `map_files`, which takes privilege even for a process's own links.
pub fn can_open_without_name() -> bool {
    let Ok(links) = std::fs::read_dir("/proc/self/map_files") else {
        return false;
    };
    match links.flatten().next() {
        Some(link) => std::fs::metadata(link.path()).is_ok(),
        None => false,
    }
}

/// The path of the shared memory object that a registration names.
fn path_of(registration: &Registration) -> Result<String, MemoryRefused> {
    let name = registration.name.lossy();
    let name = name.trim_start_matches('/');
    let is_printable = name.bytes().all(|byte| byte.is_ascii_graphic());
    if name.is_empty() || name.contains('/') || !is_printable {
        return Err(MemoryRefused::BadName);
    }
    Ok(format!("/dev/shm/{name}"))
}

/// Opens the file behind one of a client's areas: by its path if that still leads to it, or else through the client.
fn open_mapped(peer: Peer, path: &str, areas: &[Area]) -> Result<File, MemoryRefused> {
    let is_mapped = |file| areas.iter().any(|area| area.file == file);
    if let Some(file) = open_if(path, libc::O_NOFOLLOW, is_mapped) {
        return Ok(file);
    }
    match areas {
        [] => Err(MemoryRefused::NotMapped),
        [area] => {
            let link = format!("/proc/{}/map_files/{:x}-{:x}", peer.pid, area.start, area.first_end);
            open_if(&link, 0, is_mapped).ok_or(MemoryRefused::NameTaken)
        }
        // Nothing tells which of several files of that name the client means.
        _ => Err(MemoryRefused::NameTaken),
    }
}

/// Opens the file that a client has announced, if its memory map proves that it maps `bytes` of that file. This blocks.
pub fn open_proven(peer: Peer, registration: &Registration, bytes: u64) -> Result<(File, FileId), MemoryRefused> {
    let path = path_of(registration)?;
    let maps = std::fs::read(format!("/proc/{}/maps", peer.pid)).map_err(MemoryRefused::MapsUnreadable)?;
    let mut areas = areas_of(&String::from_utf8_lossy(&maps), &path);
    areas.retain(|area| area.bytes() >= bytes);
    // The address that is announced for a ring is a dummy.
    if registration.is_data {
        areas.retain(|area| area.start == registration.address);
    }

    let file = open_mapped(peer, &path, &areas)?;
    let metadata = file.metadata().map_err(MemoryRefused::Map)?;
    // A socket can outlive its process, whose number may then pass to someone else's.
    if metadata.uid() != peer.uid {
        return Err(MemoryRefused::OtherOwner);
    }
    Ok((file, FileId::of(&metadata)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_writable_shared_mappings_of_that_very_name_count() {
        let maps = "\
1000-3000 rw-s 00000000 00:1a 7    /dev/shm/a (deleted)
3000-4000 rw-s 00002000 00:1a 7    /dev/shm/a (deleted)
4000-5000 rw-s 00009000 00:1a 7    /dev/shm/a (deleted)
5000-6000 r--s 00000000 00:1a 8    /dev/shm/a
6000-7000 rw-p 00000000 00:1a 8    /dev/shm/a
7000-8000 rw-s 00000000 00:1a 9    /dev/shm/ab
8000-9000 rw-s 00000000 08:01 5    /tmp/dev/shm/a
9000-a000 rw-s 00000000 08:01 6    /tmp/x /dev/shm/a";
        let expected = Area {
            start: 0x1000,
            first_end: 0x3000,
            end: 0x4000,
            file: FileId {
                device: libc::makedev(0, 0x1a),
                inode: 7,
            },
        };
        assert_eq!(areas_of(maps, "/dev/shm/a"), [expected]);
    }
}
