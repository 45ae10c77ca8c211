//! TCP for the HTTP library, with waits that heed the call's deadline and cancellation.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, connect, send, socket_with};
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport};

use crate::s3::control::{self, until_ready};

#[derive(Debug)]
pub struct SocketConnector {
    /// How long a connection may make no progress.
    pub timeout: Duration,
}

impl SocketConnector {
    fn connect_to(&self, address: &SocketAddr) -> io::Result<TcpStream> {
        let family = match address {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let stream = TcpStream::from(socket_with(family, SocketType::STREAM, flags, None)?);
        match connect(&stream, address) {
            Ok(()) => {}
            Err(Errno::INPROGRESS) => until_ready(stream.as_fd(), PollFlags::OUT, self.timeout)?,
            Err(error) => return Err(error.into()),
        }
        if let Some(error) = stream.take_error()? {
            return Err(error);
        }
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

impl Connector for SocketConnector {
    type Out = Socket;

    fn connect(&self, details: &ConnectionDetails<'_>, _: Option<()>) -> Result<Option<Socket>, ureq::Error> {
        let mut failure = ureq::Error::HostNotFound;
        for address in &details.addrs {
            match self.connect_to(address) {
                Ok(stream) => {
                    let config = details.config;
                    return Ok(Some(Socket {
                        stream,
                        buffers: LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size()),
                        timeout: self.timeout,
                    }));
                }
                Err(cause) => failure = cause.into(),
            }
        }
        Err(failure)
    }
}

#[derive(Debug)]
pub struct Socket {
    /// It never blocks.
    stream: TcpStream,
    buffers: LazyBuffers,
    timeout: Duration,
}

impl Transport for Socket {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, _: NextTimeout) -> Result<(), ureq::Error> {
        control::check().map_err(io::Error::other)?;
        let mut unsent = &self.buffers.output()[..amount];
        while !unsent.is_empty() {
            match send(&self.stream, unsent, SendFlags::NOSIGNAL) {
                Ok(count) => unsent = &unsent[count..],
                Err(Errno::AGAIN) => until_ready(self.stream.as_fd(), PollFlags::OUT, self.timeout)?,
                Err(error) => return Err(io::Error::from(error).into()),
            }
        }
        Ok(())
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, ureq::Error> {
        control::check().map_err(io::Error::other)?;
        loop {
            match self.stream.read(self.buffers.input_append_buf()) {
                Ok(count) => {
                    self.buffers.input_appended(count);
                    return Ok(count > 0);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    until_ready(self.stream.as_fd(), PollFlags::IN, self.timeout)?;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// An idle connection that has something to read has been closed, or is out of step.
    fn is_open(&mut self) -> bool {
        let peeked = self.stream.peek(&mut [0]);
        peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}
