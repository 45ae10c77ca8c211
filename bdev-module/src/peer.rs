//! Who is at the other end of a socket.
#![expect(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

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
    if result == 0 { Ok(Peer { pid: credentials.pid, uid: credentials.uid }) } else { Err(io::Error::last_os_error()) }
}

/// As the kernel's tables of sockets write it.
fn table_form(address: SocketAddr) -> String {
    let octets = match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let words: String = octets.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word))).collect();
    format!("{words}:{:04X}", address.port())
}

/// For a peer on loopback, over `"tcp"` or `"udp"`. This blocks: it looks through every process for the socket.
pub fn of_ip_socket(protocol: &str, peer: SocketAddr, own: SocketAddr) -> io::Result<Peer> {
    let table = std::fs::read_to_string(format!("/proc/net/{protocol}{}", if peer.is_ipv6() { "6" } else { "" }))?;
    let [exact, any, own] = [peer, SocketAddr::new(unspecified(peer), peer.port()), own].map(table_form);
    let entry = |line: &str| {
        let [_, local, remote, _, _, _, _, uid, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        // A UDP client need be neither connected nor bound to an address.
        let is_unconnected = protocol == "udp" && remote.ends_with(":0000") && (local == exact || local == any);
        let is_peer = (local == exact && remote == own) || is_unconnected;
        Some((uid.parse::<u32>().ok().filter(|_| is_peer)?, format!("socket:[{inode}]")))
    };
    let unknown = || io::Error::other("its process cannot be told; the target needs the client's user, or privilege");
    let [(uid, link)] = &table.lines().filter_map(entry).collect::<Vec<_>>()[..] else { return Err(unknown()) };
    let has_socket = |pid: &i32| {
        let mut files = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        files.any(|file| std::fs::read_link(file.path()).is_ok_and(|target| target == Path::new(link)))
    };
    let mut processes =
        std::fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(Peer { pid: processes.find(has_socket).ok_or_else(unknown)?, uid: *uid })
}

fn unspecified(like: SocketAddr) -> IpAddr {
    if like.is_ipv4() { [0; 4].into() } else { [0u8; 16].into() }
}
