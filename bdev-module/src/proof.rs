//! Finding the very file that a client has mapped. Its name proves nothing: another process may have taken it over.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use gusli_wire::Registration;

use crate::peer::Peer;

#[derive(Debug, thiserror::Error)]
pub enum Unproven {
    #[error("its name is not that of a shared memory object")]
    BadName,
    #[error(
        "the client's memory map cannot be read ({0}); the target needs the client's user or privilege, and its PID namespace"
    )]
    MapsUnreadable(io::Error),
    #[error("the client does not map it for writing where it says")]
    NotMapped,
    #[error("another process has taken over its name, and the target lacks the privilege to open it without")]
    NameTaken,
    #[error("it belongs to another user than the client's")]
    OtherOwner,
    #[error("it has {actual} bytes, and the client announced {announced}")]
    Short { actual: u64, announced: u64 },
    #[error("it is not a file in ordinary pages of memory")]
    NotMemory,
    #[error("process {0} maps it too")]
    Shared(i32),
    #[error("it cannot be mapped: {0}")]
    Map(io::Error),
    #[error("the limit on {0} has been reached")]
    Limit(&'static str),
}

/// A device and an inode.
pub type FileId = (u64, u64);

/// A writable, shared mapping that starts at the start of its file.
#[derive(Debug, PartialEq, Eq)]
struct Area {
    start: u64,
    /// As the kernel names it in `map_files`.
    first_end: u64,
    /// With the areas that continue it: `mlock` and the like split a mapping.
    end: u64,
    file: FileId,
}

fn areas_of(maps: &str, path: &str) -> Vec<Area> {
    let mut areas: Vec<Area> = Vec::new();
    let parse = |line: &str| {
        let line = line.strip_suffix(" (deleted)").unwrap_or(line);
        let [span, "rw-s", offset, device, inode] = line.strip_suffix(path)?.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let ((start, end), (major, minor)) = (span.split_once('-')?, device.split_once(':')?);
        let [start, end, offset] = [start, end, offset].map(|number| u64::from_str_radix(number, 16).ok());
        let device = libc::makedev(
            u32::from_str_radix(major, 16).ok()?,
            u32::from_str_radix(minor, 16).ok()?,
        );
        Some((
            Area {
                start: start?,
                first_end: end?,
                end: end?,
                file: (device, inode.parse().ok()?),
            },
            offset?,
        ))
    };
    for (area, offset) in maps.lines().filter_map(parse) {
        match areas.last_mut() {
            _ if offset == 0 => areas.push(area),
            Some(last) if (last.file, last.end, last.end - last.start) == (area.file, area.start, offset) => {
                last.end = area.end
            }
            _ => {}
        }
    }
    areas
}

fn open(path: &str, flags: i32, is_wanted: impl Fn(FileId) -> bool) -> Option<File> {
    // The name is looked at before it is opened for writing, which has effects on some kinds of file.
    let handle = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_PATH | flags)
        .open(path)
        .ok()?;
    handle
        .metadata()
        .ok()
        .filter(|found| found.is_file() && is_wanted((found.dev(), found.ino())))?;
    OpenOptions::new()
        .read(true)
        .write(true)
        .open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle)))
        .ok()
}

/// It takes privilege to follow the links in `map_files`, even a process's own.
pub fn can_open_without_name() -> bool {
    let mut links = std::fs::read_dir("/proc/self/map_files")
        .into_iter()
        .flatten()
        .flatten();
    links.next().is_some_and(|link| std::fs::metadata(link.path()).is_ok())
}

/// This blocks.
pub fn open_proven(peer: Peer, registration: &Registration, bytes: u64) -> Result<(File, FileId), Unproven> {
    let name = registration.name.lossy();
    let name = name.trim_start_matches('/');
    if name.is_empty() || name.contains('/') || !name.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Unproven::BadName);
    }
    let path = format!("/dev/shm/{name}");
    let maps = std::fs::read(format!("/proc/{}/maps", peer.pid)).map_err(Unproven::MapsUnreadable)?;
    let mut areas = areas_of(&String::from_utf8_lossy(&maps), &path);
    areas
        .retain(|area| area.end - area.start >= bytes && (!registration.is_data || area.start == registration.address));

    let by_name = open(&path, libc::O_NOFOLLOW, |file| {
        areas.iter().any(|area| area.file == file)
    });
    let file = match (by_name, &areas[..]) {
        (Some(file), _) => file,
        (None, []) => return Err(Unproven::NotMapped),
        (None, [area]) => {
            let link = format!("/proc/{}/map_files/{:x}-{:x}", peer.pid, area.start, area.first_end);
            open(&link, 0, |file| file == area.file).ok_or(Unproven::NameTaken)?
        }
        (None, _) => return Err(Unproven::NameTaken),
    };
    let found = file.metadata().map_err(Unproven::Map)?;
    // A socket can outlive its process, whose number may then pass to someone else's.
    if found.uid() != peer.uid {
        return Err(Unproven::OtherOwner);
    }
    Ok((file, (found.dev(), found.ino())))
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
            file: (libc::makedev(0, 0x1a), 7),
        };
        assert_eq!(areas_of(maps, "/dev/shm/a"), [expected]);
    }
}
