//! Listening on a TCP address, by a socket that the process has inherited if it has one for that address.
//!
//! The service manager holds such a socket too. So while the process restarts, connections wait and are not refused.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

struct Inherited {
    address: SocketAddr,
    /// A listener holds a second reference for as long as it accepts.
    socket: Arc<TcpListener>,
}

static INHERITED: Mutex<Vec<Inherited>> = Mutex::new(Vec::new());

/// Keeps listening sockets for later calls of [`listen`].
pub fn inherit(sockets: Vec<TcpListener>) -> io::Result<()> {
    for socket in sockets {
        INHERITED.lock().unwrap().push(Inherited {
            address: socket.local_addr()?,
            socket: Arc::new(socket),
        });
    }
    Ok(())
}

/// A socket that listens on an address.
pub fn listen(address: SocketAddr) -> io::Result<Arc<TcpListener>> {
    let inherited = INHERITED.lock().unwrap();
    let mut free = inherited.iter().filter(|entry| entry.is_unused());
    if let Some(entry) = free.clone().find(|entry| entry.address == address) {
        return Ok(entry.socket.clone());
    }
    TcpListener::bind(address).map(Arc::new).map_err(|cause| {
        match free.find(|entry| entry.address.port() == address.port()) {
            Some(rival) => io::Error::other(format!(
                "{cause}; systemd listens on {}, so give ListenStream= and the listener the same address",
                rival.address
            )),
            None => cause,
        }
    })
}

/// The addresses of the inherited sockets from which nobody accepts.
pub fn unused() -> Vec<SocketAddr> {
    let inherited = INHERITED.lock().unwrap();
    let unused = inherited.iter().filter(|entry| entry.is_unused());
    unused.map(|entry| entry.address).collect()
}

impl Inherited {
    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.socket) == 1
    }
}
