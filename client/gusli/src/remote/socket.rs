//! Control messages to and from a server. Nothing here waits for the server.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use gusli_wire::{IP_PORT, MESSAGE_BYTES, Message};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType};

use crate::config::Location;

/// The server is on this machine, so it answers at once or its backlog is full.
const TCP_CONNECT_TIMEOUT: Duration = Duration::from_millis(100);
/// How much one read takes from the socket at most.
const READ_BYTES: usize = 64 * MESSAGE_BYTES;

/// The server has closed the connection, and so touches none of its memory any more.
pub struct Closed;

pub struct Socket {
    socket: OwnedFd,
    pub is_datagram: bool,
    /// Bytes that have been read, and not yet handled as messages.
    received: Vec<u8>,
}

fn server_address(ip: IpAddr) -> io::Result<SocketAddr> {
    if !ip.is_loopback() {
        return Err(io::Error::other(
            "data travels in shared memory, so the address must be on loopback",
        ));
    }
    Ok(SocketAddr::new(ip, IP_PORT))
}

fn connect_unix(path: &Path) -> io::Result<OwnedFd> {
    // A blocking socket would wait for a server whose backlog is full.
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &net::SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

fn connect_tcp(server: SocketAddr) -> io::Result<OwnedFd> {
    let stream = TcpStream::connect_timeout(&server, TCP_CONNECT_TIMEOUT)?;
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)?;
    Ok(stream.into())
}

fn connect_udp(server: SocketAddr) -> io::Result<OwnedFd> {
    let any_port = 0;
    let socket = UdpSocket::bind((server.ip(), any_port))?;
    socket.connect(server)?;
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}

impl Socket {
    /// Connects to the location of a server.
    pub fn connect(location: &Location) -> io::Result<Self> {
        let socket = match location {
            Location::Socket(path) => connect_unix(path)?,
            Location::Tcp(ip) => connect_tcp(server_address(*ip)?)?,
            Location::Udp(ip) => connect_udp(server_address(*ip)?)?,
            _ => unreachable!("only a server is connected to"),
        };
        Ok(Self {
            socket,
            is_datagram: matches!(location, Location::Udp(_)),
            received: Vec::new(),
        })
    }

    /// Sends a message, and returns false if the socket is full. Other failures show at the next receive.
    pub fn send(&self, message: Message) -> bool {
        self.send_with_control(message, &mut SendAncillaryBuffer::default())
    }

    /// As [`Socket::send`], and passes a file along with the message.
    pub fn send_with_file(&self, message: Message, file: BorrowedFd<'_>) -> bool {
        let files = [file];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let has_fitted = control.push(SendAncillaryMessage::ScmRights(&files));
        assert!(has_fitted, "there is space for one file");
        self.send_with_control(message, &mut control)
    }

    fn send_with_control(&self, message: Message, control: &mut SendAncillaryBuffer<'_, '_, '_>) -> bool {
        let bytes = message.encode();
        match net::sendmsg(&self.socket, &[IoSlice::new(&bytes)], control, SendFlags::NOSIGNAL) {
            Ok(MESSAGE_BYTES) => true,
            Err(Errno::AGAIN | Errno::INTR) => false,
            // Nothing can follow a failure, or a part of a message.
            Ok(_) | Err(_) => {
                self.ask_to_close();
                true
            }
        }
    }

    /// Tells the server that nothing more will come. The server closes in turn, once it is done with what it has.
    pub fn ask_to_close(&self) {
        // Either call fails only if the connection has ended.
        if self.is_datagram {
            // An empty datagram reads as the end of a stream does.
            let _ = net::send(&self.socket, &[], SendFlags::NOSIGNAL);
        } else {
            let _ = net::shutdown(&self.socket, net::Shutdown::Write);
        }
    }

    /// The next message that is not a doorbell, or `None` if there is none yet.
    pub fn receive(&mut self) -> Result<Option<Message>, Closed> {
        loop {
            if let Some(message) = self.take_received() {
                return Ok(Some(message));
            }
            let mut bytes = [0; READ_BYTES];
            match rustix::io::read(&self.socket, &mut bytes) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Ok(0) | Err(_) => return Err(Closed),
                Ok(count) => self.received.extend_from_slice(&bytes[..count]),
            }
        }
    }

    /// Takes the first message that is not a doorbell from what has been read, and discards the doorbells before it.
    fn take_received(&mut self) -> Option<Message> {
        let (messages, _) = self.received.as_chunks();
        let mut used_bytes = 0;
        let mut found = None;
        for message in messages.iter().map(Message::decode) {
            used_bytes += MESSAGE_BYTES;
            if message != Message::Completed {
                found = Some(message);
                break;
            }
        }
        self.received.drain(..used_bytes);
        found
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
