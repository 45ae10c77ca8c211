//! Control messages to and from a server. Nothing here waits for it.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use gusli_wire::{IP_PORT, MESSAGE_BYTES, Message};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType};

use crate::Location;

/// The server is on this machine, so it answers at once or its backlog is full.
const TCP_CONNECT_TIMEOUT: Duration = Duration::from_millis(100);

/// The server has closed the connection, and so touches no memory of it any more.
pub struct Closed;

pub struct Socket {
    socket: OwnedFd,
    pub is_datagram: bool,
    received: Vec<u8>,
}

impl Socket {
    pub fn connect(location: &Location) -> io::Result<Self> {
        let local = |address: IpAddr| match address.is_loopback() {
            true => Ok((address, IP_PORT)),
            false => Err(io::Error::other(
                "data travels in shared memory, so the address must be on loopback",
            )),
        };
        let socket: OwnedFd = match *location {
            Location::Socket(ref path) => {
                let socket = net::socket_with(
                    AddressFamily::UNIX,
                    SocketType::STREAM,
                    SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
                    None,
                )?;
                net::connect(&socket, &net::SocketAddrUnix::new(path)?).map(|()| socket)?
            }
            Location::Tcp(address) => {
                let stream = TcpStream::connect_timeout(&local(address)?.into(), TCP_CONNECT_TIMEOUT)?;
                stream.set_nodelay(true).map(|()| stream.into())?
            }
            Location::Udp(address) => {
                let (server, socket) = (local(address)?, UdpSocket::bind((local(address)?.0, 0))?);
                socket.connect(server).map(|()| socket.into())?
            }
            _ => unreachable!("only a server is connected to"),
        };
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self {
            socket,
            is_datagram: matches!(location, Location::Udp(_)),
            received: Vec::new(),
        })
    }

    /// Returns false if the socket is full. Other failures show at the next receive.
    pub fn send(&self, message: Message, file: Option<BorrowedFd<'_>>) -> bool {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        match net::sendmsg(
            &self.socket,
            &[IoSlice::new(&message.encode())],
            &mut control,
            SendFlags::NOSIGNAL,
        ) {
            Ok(MESSAGE_BYTES) => {}
            Err(Errno::AGAIN | Errno::INTR) => return false,
            _ => self.ask_to_close(),
        }
        true
    }

    /// The server closes in turn, once it is done with what it has.
    pub fn ask_to_close(&self) {
        // Either fails only if the connection has ended. An empty datagram reads as the end of a stream does.
        let _ = match self.is_datagram {
            true => net::send(&self.socket, &[], SendFlags::NOSIGNAL).map(drop),
            false => net::shutdown(&self.socket, net::Shutdown::Write),
        };
    }

    /// The next message that is not a doorbell.
    pub fn receive(&mut self) -> Result<Option<Message>, Closed> {
        loop {
            let messages = self.received.as_chunks().0;
            let found = messages
                .iter()
                .map(Message::decode)
                .enumerate()
                .find(|(_, message)| *message != Message::Completed);
            self.received
                .drain(..found.map_or(messages.len(), |(index, _)| index + 1) * MESSAGE_BYTES);
            if let Some((_, message)) = found {
                return Ok(Some(message));
            }
            let mut bytes = [0; 64 * MESSAGE_BYTES];
            match rustix::io::read(&self.socket, &mut bytes) {
                Ok(count @ 1..) => self.received.extend_from_slice(&bytes[..count]),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                _ => return Err(Closed),
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
