//! Who is at the other end of a TCP or UDP socket on loopback. The kernel's table of sockets gives the user and the
//! socket's inode, and the process is the one that has that inode open.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use crate::peer::{Peer, ProcessId};

/// While sockets come and go, a reading of the kernel's table can repeat a line or miss one.
const TABLE_READS_MAX: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IpProtocol {
    Tcp,
    Udp,
}

/// The client's socket, as the kernel's table shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct TableEntry {
    uid: u32,
    inode: u64,
}

/// Writes an address as the kernel's tables of sockets do.
fn table_form(address: SocketAddr) -> String {
    let octets = match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let (words, _) = octets.as_chunks();
    let ip: String = words
        .iter()
        .map(|word| format!("{:08X}", u32::from_ne_bytes(*word)))
        .collect();
    format!("{ip}:{:04X}", address.port())
}

/// The same port on every address.
fn on_any_address(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, address.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, address.port()).into(),
    }
}

/// Finds the client's socket in a table of sockets, if exactly one fits.
fn find_socket(table: &str, protocol: IpProtocol, client: SocketAddr, server: SocketAddr) -> Option<TableEntry> {
    let client_unbound = table_form(on_any_address(client));
    let client = table_form(client);
    let server = table_form(server);
    let is_clients = |local: &str, remote: &str| {
        let is_connected = local == client && remote == server;
        // A UDP client need be neither connected nor bound to an address.
        let is_unconnected = protocol == IpProtocol::Udp && remote.ends_with(":0000");
        is_connected || (is_unconnected && (local == client || local == client_unbound))
    };

    let mut found = None;
    for line in table.lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        let [_, local, remote, _, _, _, _, uid, _, inode, ..] = words[..] else {
            continue;
        };
        let (Ok(uid), Ok(inode)) = (uid.parse(), inode.parse()) else {
            continue;
        };
        let is_closed = inode == 0;
        if is_closed || !is_clients(local, remote) {
            continue;
        }
        let entry = TableEntry { uid, inode };
        if found.is_some_and(|earlier| earlier != entry) {
            return None;
        }
        found = Some(entry);
    }
    found
}

/// Whether a process has the socket with this inode open, as far as this process may see.
fn has_socket(pid: ProcessId, inode: u64) -> bool {
    let Ok(descriptors) = std::fs::read_dir(format!("/proc/{pid}/fd")) else {
        return false;
    };
    let wanted = format!("socket:[{inode}]");
    descriptors
        .flatten()
        .filter_map(|descriptor| std::fs::read_link(descriptor.path()).ok())
        .any(|target| target == Path::new(&wanted))
}

/// Finds the process whose socket at `client` talks to `server`. This blocks: it looks through every process.
pub fn peer_of_ip_socket(protocol: IpProtocol, client: SocketAddr, server: SocketAddr) -> io::Result<Peer> {
    let table_path = match (protocol, client) {
        (IpProtocol::Tcp, SocketAddr::V4(_)) => "/proc/net/tcp",
        (IpProtocol::Tcp, SocketAddr::V6(_)) => "/proc/net/tcp6",
        (IpProtocol::Udp, SocketAddr::V4(_)) => "/proc/net/udp",
        (IpProtocol::Udp, SocketAddr::V6(_)) => "/proc/net/udp6",
    };
    let unknown = || io::Error::other("its process cannot be told; the target needs the client's user, or privilege");
    let TableEntry { uid, inode } = (0..TABLE_READS_MAX)
        .filter_map(|_| std::fs::read_to_string(table_path).ok())
        .find_map(|table| find_socket(&table, protocol, client, server))
        .ok_or_else(unknown)?;
    let pid = std::fs::read_dir("/proc")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .map(ProcessId)
        .find(|&pid| has_socket(pid, inode))
        .ok_or_else(unknown)?;
    Ok(Peer { pid, uid })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_and_closed_sockets_are_no_rivals() {
        let client = "127.0.0.1:4000".parse().unwrap();
        let server = "127.0.0.1:2051".parse().unwrap();
        let addresses = format!("{} {}", table_form(client), table_form(server));
        let find_among = |inodes: &[u64]| {
            let line = |inode| format!("0: {addresses} 01 0:0 0:0 0 1000 0 {inode} 1\n");
            let table: String = inodes.iter().map(line).collect();
            find_socket(&table, IpProtocol::Tcp, client, server)
        };
        assert_eq!(find_among(&[0, 7, 7]), Some(TableEntry { uid: 1000, inode: 7 }));
        assert_eq!(find_among(&[7, 8]), None);
    }
}
