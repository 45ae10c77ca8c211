//! Who is at the other end of a socket.
#![expect(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

/// While sockets come and go, a reading of the kernel's table can repeat a line or miss one.
const TABLE_READS_MAX: usize = 5;

#[derive(Clone, Copy)]
pub struct Peer {
    /// Zero for a process in a PID namespace that this one cannot see into, which rustix's type cannot hold.
    pub pid: i32,
    pub uid: u32,
}

pub fn of_unix_socket(socket: &OwnedFd) -> io::Result<Peer> {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = libc::socklen_t::try_from(size_of_val(&credentials)).expect("it has 12 bytes");
    // SAFETY: both pointers are to locals, and `len` is the size of the first.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut credentials).cast(),
            &raw mut len,
        )
    };
    if result == 0 {
        Ok(Peer {
            pid: credentials.pid,
            uid: credentials.uid,
        })
    } else {
        Err(io::Error::last_os_error())
    }
}

/// As the kernel's tables of sockets write it.
fn table_form(address: SocketAddr) -> String {
    let octets = match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let words: String = octets
        .as_chunks()
        .0
        .iter()
        .map(|word| format!("{:08X}", u32::from_ne_bytes(*word)))
        .collect();
    format!("{words}:{:04X}", address.port())
}

/// The user and the inode of the peer's socket, if a table of sockets has exactly one that fits.
fn find_socket(table: &str, is_udp: bool, peer: SocketAddr, own: SocketAddr) -> Option<(u32, u64)> {
    let [exact, any, own] = [peer, SocketAddr::new(unspecified(peer), peer.port()), own].map(table_form);
    let entry = |line: &str| {
        let [_, local, remote, _, _, _, _, uid, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        // A UDP client need be neither connected nor bound to an address.
        let is_unconnected = is_udp && remote.ends_with(":0000") && (local == exact || local == any);
        let is_peer = (local == exact && remote == own) || is_unconnected;
        Some((
            uid.parse().ok()?,
            inode.parse().ok().filter(|&inode| is_peer && inode != 0)?,
        ))
    };
    let mut found = table.lines().filter_map(entry);
    found.next().filter(|first| found.all(|other| other == *first))
}

/// For a peer on loopback, over `"tcp"` or `"udp"`. This blocks: it looks through every process for the socket.
pub fn of_ip_socket(protocol: &str, peer: SocketAddr, own: SocketAddr) -> io::Result<Peer> {
    let path = format!("/proc/net/{protocol}{}", if peer.is_ipv6() { "6" } else { "" });
    let look = |_| find_socket(&std::fs::read_to_string(&path).ok()?, protocol == "udp", peer, own);
    let unknown = || io::Error::other("its process cannot be told; the target needs the client's user, or privilege");
    let (uid, inode) = (0..TABLE_READS_MAX).find_map(look).ok_or_else(unknown)?;
    let link = format!("socket:[{inode}]");
    let has_socket = |pid: &i32| {
        let mut files = std::fs::read_dir(format!("/proc/{pid}/fd"))
            .into_iter()
            .flatten()
            .flatten();
        files.any(|file| std::fs::read_link(file.path()).is_ok_and(|target| target == Path::new(&link)))
    };
    let mut processes = std::fs::read_dir("/proc")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(Peer {
        pid: processes.find(has_socket).ok_or_else(unknown)?,
        uid,
    })
}

fn unspecified(like: SocketAddr) -> IpAddr {
    if like.is_ipv4() {
        [0; 4].into()
    } else {
        [0u8; 16].into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_and_closed_sockets_are_no_rivals() {
        let [peer, own] = ["127.0.0.1:4000", "127.0.0.1:2051"].map(|text| text.parse().unwrap());
        let line = |inode| {
            format!(
                "0: {} {} 01 0:0 0:0 0 1000 0 {inode} 1\n",
                table_form(peer),
                table_form(own)
            )
        };
        assert_eq!(
            find_socket(&[0, 7, 7].map(line).concat(), false, peer, own),
            Some((1000, 7))
        );
        assert_eq!(find_socket(&[7, 8].map(line).concat(), false, peer, own), None);
    }
}
