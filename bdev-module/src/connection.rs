//! Whole messages over one client's socket, of any kind.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use gusli_wire::{Corrupt, MESSAGE_BYTES, Message, Text};
use kantele_runtime::{Async, Direction, IoError, TimedOut, sleep, timeout, yield_now};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, Shutdown};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::listener::Endpoint;
use crate::peer::Peer;
use crate::proof::Unproven;
use crate::rings::Broken;

const READ_BYTES: usize = 64 * MESSAGE_BYTES;
/// A busy stock client rings all the time, and the ring is polled anyway, so its doorbells are read in batches.
const DOORBELL_PAUSE: Duration = Duration::from_micros(200);
/// For a client that does not read its socket.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// More of a connection's refusals and log messages are not logged.
const LOG_LINES_MAX: u32 = 32;
/// Files that have arrived ahead of their messages being handled.
const FILES_WAITING_MAX: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum Ended {
    #[error("it hung up")]
    Quietly,
    #[error("this socket has no export {0:?}")]
    NoSuchExport(Text<16>),
    #[error("its cookie for export {0:?} is wrong")]
    WrongCookie(Text<16>),
    #[error("its user, {1}, is not among the allowed_uids of export {0:?}")]
    WrongUser(Text<16>, u32),
    #[error("it sent a message or a file out of turn")]
    OutOfTurn,
    #[error("its ring was refused: {0}")]
    RingRefused(#[from] Unproven),
    #[error(transparent)]
    Corrupt(#[from] Corrupt),
    #[error(transparent)]
    Broken(#[from] Broken),
    #[error("it does not read its socket")]
    Deaf(#[from] TimedOut),
    #[error(transparent)]
    Device(#[from] IoError),
}

/// A client's socket as a listener hands it over.
pub struct Accepted {
    pub socket: OwnedFd,
    pub endpoint: Endpoint,
    /// What the listener has already read.
    pub received: Vec<u8>,
}

pub struct Connection {
    socket: Async<OwnedFd>,
    pub endpoint: Endpoint,
    pub peer: Peer,
    /// UDP has no hang-up, so the process itself is watched.
    process: Option<Async<OwnedFd>>,
    received: RefCell<Vec<u8>>,
    files: RefCell<VecDeque<OwnedFd>>,
    log_lines: Cell<u32>,
}

impl Connection {
    pub fn new(
        Accepted {
            socket,
            endpoint,
            received,
        }: Accepted,
        peer: Peer,
    ) -> io::Result<Self> {
        let watched = Pid::from_raw(peer.pid).filter(|_| matches!(endpoint, Endpoint::Udp(_)));
        let process = watched
            .map(|pid| Async::new(pidfd_open(pid, PidfdFlags::empty())?))
            .transpose()?;
        let (received, files, log_lines) = (received.into(), RefCell::default(), Cell::new(0));
        Ok(Self {
            socket: Async::new(socket)?,
            endpoint,
            peer,
            process,
            received,
            files,
            log_lines,
        })
    }

    /// Safe to drop and call again. Doorbells only wake the thread, which has happened by now.
    pub async fn receive(&self, has_session: bool) -> Result<Message, Ended> {
        let mut is_drained = false;
        loop {
            if let Some(message) = self.next_received(has_session) {
                // A doorbell with no session is from a UDP client that has missed the end of its own.
                return if message == Message::Submitted {
                    Err(Ended::Quietly)
                } else {
                    Ok(message)
                };
            } else if self.files.borrow().len() > FILES_WAITING_MAX {
                return Err(Ended::OutOfTurn);
            }
            if is_drained {
                sleep(DOORBELL_PAUSE).await
            } else {
                yield_now().await
            }
            let read = self.socket.io(Direction::Read, |socket| self.read(socket));
            let Either::Left((Ok(count @ 1..), _)) = select(pin!(read), pin!(self.process_exit())).await else {
                return Err(Ended::Quietly);
            };
            is_drained = count < READ_BYTES;
        }
    }

    async fn process_exit(&self) {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let Some(process) = &self.process else {
            return std::future::pending().await;
        };
        let has_exited =
            |process: &OwnedFd| match poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default()))? {
                0 => Err(io::ErrorKind::WouldBlock.into()),
                _ => Ok(()),
            };
        let _ = process.io(Direction::Read, has_exited).await;
    }

    fn read(&self, socket: &OwnedFd) -> io::Result<usize> {
        let (mut bytes, mut space) = (
            [0; READ_BYTES],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let count = rustix::net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?
        .bytes;
        self.received.borrow_mut().extend_from_slice(&bytes[..count]);
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files.borrow_mut().extend(files);
            }
        }
        Ok(count)
    }

    fn next_received(&self, skips_doorbells: bool) -> Option<Message> {
        let mut received = self.received.borrow_mut();
        let mut messages = received.as_chunks().0.iter().map(Message::decode).enumerate();
        let found = messages.find(|(_, message)| !skips_doorbells || *message != Message::Submitted);
        let used = found.map_or(received.len() / MESSAGE_BYTES, |(index, _)| index + 1);
        received.drain(..used * MESSAGE_BYTES);
        found.map(|(_, message)| message)
    }

    /// The file that came with a registration.
    pub fn take_file(&self) -> Result<OwnedFd, Ended> {
        self.files.borrow_mut().pop_front().ok_or(Ended::OutOfTurn)
    }

    pub fn try_send(&self, message: Message) -> io::Result<()> {
        // Only a TCP socket that has not been read for long takes a part, and nothing can follow that.
        if rustix::net::send(self.socket.get(), &message.encode(), SendFlags::NOSIGNAL)? < MESSAGE_BYTES {
            rustix::net::shutdown(self.socket.get(), Shutdown::Read)?;
        }
        Ok(())
    }

    pub async fn send(&self, message: Message) -> Result<(), Ended> {
        let sent = timeout(
            REPLY_TIMEOUT,
            self.socket.io(Direction::Write, |_| self.try_send(message)),
        )
        .await?;
        sent.map_err(|_| Ended::Quietly)
    }

    pub fn log(&self, level: log::Level, text: std::fmt::Arguments<'_>) {
        if self.log_lines.replace(self.log_lines.get().saturating_add(1)) < LOG_LINES_MAX {
            log::log!(level, "Gusli client {}: {text}", self.peer.pid);
        }
    }

    /// The messages that mean the same inside a session and outside.
    pub async fn answer_common(&self, message: Message) -> Result<(), Ended> {
        match message {
            Message::Log(text) => {
                self.log(log::Level::Info, format_args!("says {text:?}"));
                self.send(Message::LogReply).await
            }
            // Clients send this on their way out. It ends their session, not the server.
            Message::Die => self.send(Message::DieReply).await.and(Err(Ended::Quietly)),
            Message::Reboot => Err(Ended::Quietly),
            Message::Hello { .. } | Message::Register(_) | Message::Unregister(_) => Err(Ended::OutOfTurn),
            Message::Close { device } => self.send(Message::CloseReply { device }).await,
            _ => self.send(Message::UnknownReply).await,
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // An empty datagram reads as the end of a stream does. If it cannot be sent, the client has gone.
        if matches!(self.endpoint, Endpoint::Udp(_)) {
            let _ = rustix::net::send(self.socket.get(), &[], SendFlags::NOSIGNAL);
        }
    }
}
