//! Whole messages over one client's socket, of any kind.
//!
//! Invariants:
//! - The socket is read only when no whole message is waiting, so a client cannot make the server buffer more than one
//!   read's worth of bytes, or more than a few files.
//! - No wait for the client to read is longer than [`REPLY_TIMEOUT`].

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use gusli_wire::{MESSAGE_BYTES, Message};
use kantele_runtime::{Async, Direction, TimedOut, sleep, timeout, yield_now};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, Shutdown};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::endpoint::{Accepted, Endpoint};
use crate::peer::Peer;

/// How much one read takes from the socket at most.
const READ_BYTES: usize = 64 * MESSAGE_BYTES;
/// A busy stock client rings all the time, and the ring is polled anyway, so its doorbells are read in batches.
const DOORBELL_PAUSE: Duration = Duration::from_micros(200);
/// How long a reply waits for a client that does not read its socket.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// How many of a connection's refusals and log messages are logged.
const LOG_LINES_MAX: u32 = 32;
/// How many files may arrive ahead of their messages being handled.
const FILES_WAITING_MAX: usize = 4;

/// Why a connection can carry no more messages.
#[derive(Debug, thiserror::Error)]
pub enum ConnectionEnded {
    /// The ordinary end, which is not logged.
    #[error("it hung up")]
    HungUp,
    #[error("it sent a message or a file out of turn")]
    OutOfTurn,
    #[error("it does not read its socket")]
    Deaf,
}

/// One client's socket.
pub struct Connection {
    socket: Async<OwnedFd>,
    pub endpoint: Endpoint,
    pub peer: Peer,
    /// A descriptor of the client's process. UDP has no hang-up, so there the process itself is watched.
    process: Option<Async<OwnedFd>>,
    /// Bytes that have been read, and not yet handled as messages.
    received: RefCell<Vec<u8>>,
    /// Files that have been passed, and not yet claimed by their registrations.
    files: RefCell<VecDeque<OwnedFd>>,
    lines_logged: Cell<u32>,
}

impl Connection {
    pub fn new(accepted: Accepted, peer: Peer) -> io::Result<Self> {
        let process = match Pid::from_raw(peer.pid.0) {
            Some(pid) if accepted.endpoint.is_udp() => Some(Async::new(pidfd_open(pid, PidfdFlags::empty())?)?),
            _ => None,
        };
        Ok(Self {
            socket: Async::new(accepted.socket)?,
            endpoint: accepted.endpoint,
            peer,
            process,
            received: RefCell::new(accepted.received),
            files: RefCell::default(),
            lines_logged: Cell::new(0),
        })
    }

    /// The next message, while there is no session. The future is safe to drop.
    pub async fn receive_outside_session(&self) -> Result<Message, ConnectionEnded> {
        match self.receive(|_| true).await? {
            // A doorbell with no session is from a UDP client that has missed the end of its own.
            Message::Submitted => Err(ConnectionEnded::HungUp),
            message => Ok(message),
        }
    }

    /// The next message that is not a doorbell. The future is safe to drop.
    /// A doorbell only wakes the thread, and that has happened by the time that it is read.
    pub async fn receive_in_session(&self) -> Result<Message, ConnectionEnded> {
        self.receive(|message| message != Message::Submitted).await
    }

    async fn receive(&self, is_wanted: fn(Message) -> bool) -> Result<Message, ConnectionEnded> {
        let mut is_drained = false;
        loop {
            if let Some(message) = self.take_received(is_wanted) {
                return Ok(message);
            }
            if self.files.borrow().len() > FILES_WAITING_MAX {
                return Err(ConnectionEnded::OutOfTurn);
            }
            // Either way, a client that keeps sending cannot keep this thread to itself.
            if is_drained {
                sleep(DOORBELL_PAUSE).await;
            } else {
                yield_now().await;
            }
            is_drained = self.read_more().await? < READ_BYTES;
        }
    }

    /// Takes the first wanted message from what has been read, and discards the messages before it.
    fn take_received(&self, is_wanted: fn(Message) -> bool) -> Option<Message> {
        let mut received = self.received.borrow_mut();
        let (messages, _) = received.as_chunks();
        let mut used_bytes = 0;
        let mut found = None;
        for message in messages.iter().map(Message::decode) {
            used_bytes += MESSAGE_BYTES;
            if is_wanted(message) {
                found = Some(message);
                break;
            }
        }
        received.drain(..used_bytes);
        found
    }

    /// Waits until the client has sent something, and returns how many bytes were read.
    async fn read_more(&self) -> Result<usize, ConnectionEnded> {
        debug_assert!(self.received.borrow().len() < MESSAGE_BYTES);
        let read = pin!(self.socket.io(Direction::Read, |socket| self.try_read(socket)));
        let exit = pin!(self.process_exit());
        match select(read, exit).await {
            Either::Left((Ok(count), _)) if count > 0 => Ok(count),
            _ => Err(ConnectionEnded::HungUp),
        }
    }

    fn try_read(&self, socket: &OwnedFd) -> io::Result<usize> {
        let mut bytes = [0; READ_BYTES];
        let mut control_space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut control_space);
        let targets = &mut [IoSliceMut::new(&mut bytes)];
        let count = rustix::net::recvmsg(socket, targets, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
        self.received.borrow_mut().extend_from_slice(&bytes[..count]);
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files.borrow_mut().extend(files);
            }
        }
        Ok(count)
    }

    /// Returns when the client's process has exited. If the process is not watched, it never returns.
    async fn process_exit(&self) {
        let Some(process) = &self.process else {
            return std::future::pending().await;
        };
        // A process that can no longer be watched counts as gone.
        let _ = process.io(Direction::Read, try_see_exit).await;
    }

    /// Takes the file that came with a registration.
    pub fn take_file(&self) -> Result<OwnedFd, ConnectionEnded> {
        self.files.borrow_mut().pop_front().ok_or(ConnectionEnded::OutOfTurn)
    }

    fn try_send(&self, message: Message) -> io::Result<()> {
        let sent = rustix::net::send(self.socket.get(), &message.encode(), SendFlags::NOSIGNAL)?;
        // Only a TCP socket that has not been read for long takes a part of a message, and nothing can follow that.
        if sent < MESSAGE_BYTES {
            rustix::net::shutdown(self.socket.get(), Shutdown::Read)?;
        }
        Ok(())
    }

    /// Sends a reply, and waits if the socket is full.
    pub async fn send(&self, message: Message) -> Result<(), ConnectionEnded> {
        let sending = self.socket.io(Direction::Write, |_| self.try_send(message));
        match timeout(REPLY_TIMEOUT, sending).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(_)) => Err(ConnectionEnded::HungUp),
            Err(TimedOut) => Err(ConnectionEnded::Deaf),
        }
    }

    /// Tells the client that there are completions. This never waits.
    pub fn ring_doorbell(&self) {
        // If the socket is full, the client has doorbells enough to wake it.
        let _ = self.try_send(Message::Completed);
    }

    /// Logs a line about this client, unless the client has caused too many already.
    pub fn log(&self, level: log::Level, text: std::fmt::Arguments<'_>) {
        if self.lines_logged.get() < LOG_LINES_MAX {
            self.lines_logged.update(|lines| lines + 1);
            log::log!(level, "Gusli client {}: {text}", self.peer.pid);
        }
    }

    /// Answers one of the messages that mean the same inside a session and outside.
    pub async fn answer_common(&self, message: Message) -> Result<(), ConnectionEnded> {
        match message {
            Message::Log(text) => {
                self.log(log::Level::Info, format_args!("says {text:?}"));
                self.send(Message::LogReply).await
            }
            // Clients send this on their way out. It ends their session, not the server.
            Message::Die => {
                self.send(Message::DieReply).await?;
                Err(ConnectionEnded::HungUp)
            }
            Message::Reboot => Err(ConnectionEnded::HungUp),
            Message::Hello { .. } | Message::Register(_) | Message::Unregister(_) => Err(ConnectionEnded::OutOfTurn),
            Message::Close { device } => self.send(Message::CloseReply { device }).await,
            _ => self.send(Message::UnknownReply).await,
        }
    }
}

/// Succeeds if the process behind a descriptor has exited, and otherwise fails with `WouldBlock`.
fn try_see_exit(process: &OwnedFd) -> io::Result<()> {
    let no_wait = Timespec::default();
    match poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&no_wait))? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // An empty datagram reads as the end of a stream does. If it cannot be sent, the client has gone.
        if self.endpoint.is_udp() {
            let _ = rustix::net::send(self.socket.get(), &[], SendFlags::NOSIGNAL);
        }
    }
}
