//! TCP for the HTTP library, with waits that heed the call's deadline and cancellation.

use std::fmt;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, connect, send, socket_with, sockopt};
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport};

use crate::s3::control::{self, until_ready};

/// How often a connection that waits asks whether its server is gone.
const ASK_INTERVAL: Duration = Duration::from_secs(1);

/// Tells whether a server is known not to answer any more, as a target that its cluster has given up.
pub type IsGone = Arc<dyn Fn() -> bool + Send + Sync>;

/// How long a connection waits for its server.
#[derive(Clone)]
pub struct Patience {
    /// How long a connection may make no progress.
    pub timeout: Duration,
    pub is_gone: Arc<OnceLock<IsGone>>,
}

impl fmt::Debug for Patience {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.timeout.fmt(formatter)
    }
}

impl Patience {
    fn until_ready(&self, stream: &TcpStream, flags: PollFlags) -> io::Result<()> {
        let Some(is_gone) = self.is_gone.get() else {
            return until_ready(stream.as_fd(), flags, self.timeout);
        };
        let began = Instant::now();
        loop {
            match until_ready(stream.as_fd(), flags, ASK_INTERVAL.min(self.timeout)) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
                outcome => return outcome,
            }
            if began.elapsed() >= self.timeout {
                return Err(control::no_progress(self.timeout));
            }
            if is_gone() {
                // Otherwise the kernel goes on sending the request, which could then overtake a later write.
                sockopt::set_socket_linger(stream, Some(Duration::ZERO))?;
                return Err(io::Error::other("it has dropped out of its cluster"));
            }
        }
    }
}

#[derive(Debug)]
pub struct SocketConnector(pub Patience);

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
            Err(Errno::INPROGRESS) => self.0.until_ready(&stream, PollFlags::OUT)?,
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
                        patience: self.0.clone(),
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
    patience: Patience,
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
                Err(Errno::AGAIN) => self.patience.until_ready(&self.stream, PollFlags::OUT)?,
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
                    self.patience.until_ready(&self.stream, PollFlags::IN)?;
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
