//! One connection's control messages.
//!
//! The stock client aborts on a refusal, and takes a closed connection badly at any time but the hello. So a hello is
//! refused by closing; a buffer is refused by failing its I/O; and a session is ended only when it cannot go on.

use std::cell::{Cell, RefCell};
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};
use gusli_wire::{Corrupt, DeviceDescription, IN_FLIGHT_MAX, MESSAGE_BYTES, Message, Registration, Rings, Text};
use kantele_runtime::{
    Async, Device, Direction, IoError, Poller, StopToken, TimedOut, register_poller, timeout, yield_now,
};
use rustix::net::SendFlags;
use serde::Serialize;

use crate::admission::Turn;
use crate::buffers::{BUFFERS_PER_SESSION_MAX, BYTES_PER_SESSION_MAX, ClientBuffer};
use crate::data_path::{Broken, DataPath};
use crate::export::Export;
use crate::fault_guard::Guarded;
use crate::peer::Peer;
use crate::proof::Unproven;
use crate::server::Shared;

const CONNECTIONS_MAX: usize = 4096;
/// For a client that does not read its socket.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// More of a session's refusals and log messages are not logged.
const LOG_LINES_MAX: u32 = 32;

#[derive(Clone, Serialize)]
pub struct SessionStatus {
    pub id: u64,
    pub export: String,
    pub client: String,
    pub pid: i32,
    pub uid: u32,
    pub buffers: usize,
    pub buffer_bytes: u64,
}

#[derive(Debug, thiserror::Error)]
enum Ended {
    #[error("it hung up")]
    Quietly,
    #[error("this socket has no export {0:?}")]
    NoSuchExport(Text<16>),
    #[error("its cookie for export {0:?} is wrong")]
    WrongCookie(Text<16>),
    #[error("it sent a message out of turn")]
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
    #[error(transparent)]
    Socket(#[from] io::Error),
}

struct Connection {
    socket: Async<UnixStream>,
    peer: Peer,
    received: RefCell<Vec<u8>>,
    log_lines: Cell<u32>,
}

impl Connection {
    /// Safe to drop and call again. Doorbells only wake the thread, which has happened by now.
    async fn receive(&self) -> Result<Message, Ended> {
        loop {
            if let Some(message) = self.next_received() {
                return Ok(message);
            }
            yield_now().await;
            let mut bytes = [0; 16 * MESSAGE_BYTES];
            match self.socket.io(Direction::Read, |mut socket| socket.read(&mut bytes)).await {
                Ok(count @ 1..) => self.received.borrow_mut().extend_from_slice(&bytes[..count]),
                Ok(0) | Err(_) => return Err(Ended::Quietly),
            }
        }
    }

    fn next_received(&self) -> Option<Message> {
        let mut received = self.received.borrow_mut();
        let mut messages = received.as_chunks().0.iter().map(Message::decode).enumerate();
        let found = messages.find(|(_, message)| *message != Message::Submitted);
        let used = found.map_or(received.len() / MESSAGE_BYTES, |(index, _)| index + 1);
        received.drain(..used * MESSAGE_BYTES);
        found.map(|(_, message)| message)
    }

    /// A Unix socket takes so few bytes whole or not at all.
    fn try_send(socket: &UnixStream, message: Message) -> io::Result<()> {
        Ok(rustix::net::send(socket, &message.encode(), SendFlags::NOSIGNAL).map(drop)?)
    }

    async fn send(&self, message: Message) -> Result<(), Ended> {
        let sent =
            timeout(REPLY_TIMEOUT, self.socket.io(Direction::Write, |socket| Self::try_send(socket, message))).await?;
        sent.map_err(|_| Ended::Quietly)
    }

    fn log(&self, level: log::Level, text: std::fmt::Arguments<'_>) {
        if self.log_lines.replace(self.log_lines.get().saturating_add(1)) < LOG_LINES_MAX {
            log::log!(level, "Gusli client {}: {text}", self.peer.pid);
        }
    }

    /// The messages that mean the same inside a session and outside.
    async fn answer_common(&self, message: Message) -> Result<(), Ended> {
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

/// The data path as the executor polls it.
struct Polled<D: Device> {
    path: RefCell<DataPath<D>>,
    connection: Rc<Connection>,
    /// The session's task, while it waits for the data path to break or to drain.
    watcher: Cell<Option<Waker>>,
}

impl<D: Device> Poller for Polled<D> {
    fn poll(&self, now: Instant) -> bool {
        let mut path = self.path.borrow_mut();
        let progress = path.poll(now);
        if progress.ring_doorbell {
            // If the socket is full, the client has doorbells enough to wake it.
            let _ = Connection::try_send(self.connection.socket.get(), Message::Completed);
        }
        if let Some(watcher) = (path.broken.is_some() || path.draining).then(|| self.watcher.take()).flatten() {
            watcher.wake();
        }
        progress.worked
    }
}

impl<D: Device> Polled<D> {
    async fn until<T>(&self, check: impl Fn(&DataPath<D>) -> Option<T>) -> T {
        std::future::poll_fn(|context| {
            self.watcher.set(Some(context.waker().clone()));
            check(&self.path.borrow()).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// From a hello to its close.
struct Session<'a, D: Device> {
    shared: &'a Shared<D>,
    connection: &'a Rc<Connection>,
    export: Arc<Export<D>>,
    polled: Rc<Polled<D>>,
    status: SessionStatus,
    turn: Option<Turn>,
}

impl<D: Device> Session<'_, D> {
    /// Returns the reply to the client's close.
    async fn converse(&mut self) -> Result<Message, Ended> {
        self.turn = Some(self.shared.admission.enter(self.connection.peer.pid).await);
        let info = self.export.device.info();
        let (name, block_bytes, blocks) = (Text::clipped(&info.name), info.block_bytes, info.blocks);
        let mut reply =
            Message::HelloReply(DeviceDescription { name, block_bytes, blocks, in_flight_max: IN_FLIGHT_MAX });
        loop {
            self.publish_status();
            self.connection.send(reply).await?;
            reply = loop {
                match self.receive().await? {
                    Message::Register(registration) => break self.register(registration).await?,
                    Message::Unregister(registration) => {
                        if registration.is_data {
                            self.polled.path.borrow_mut().buffers.remove(registration.index);
                        }
                        break Message::UnregisterReply(registration.accepted());
                    }
                    Message::Close { device } => return Ok(Message::CloseReply { device }),
                    other => self.connection.answer_common(other).await?,
                }
            };
        }
    }

    async fn receive(&self) -> Result<Message, Ended> {
        match select(pin!(self.polled.until(|path| path.broken)), pin!(self.connection.receive())).await {
            Either::Left((broken, _)) => Err(broken.into()),
            Either::Right((message, _)) => message,
        }
    }

    async fn map(&self, registration: Registration, bytes: u64) -> Result<Arc<Guarded>, Unproven> {
        if self.status.buffers >= BUFFERS_PER_SESSION_MAX || self.status.buffer_bytes + bytes > BYTES_PER_SESSION_MAX {
            return Err(Unproven::Limit("a session's buffers"));
        }
        let (mappings, peer) = (self.shared.mappings.clone(), self.connection.peer);
        self.shared.prover.run(move || mappings.map(peer, &registration, bytes)).await
    }

    async fn register(&mut self, registration: Registration) -> Result<Message, Ended> {
        let bytes = u64::from(registration.blocks) * u64::from(self.export.device.info().block_bytes);
        if registration.is_data {
            let memory = self.map(registration, bytes).await.inspect_err(|cause| {
                self.connection
                    .log(log::Level::Warn, format_args!("I/O on buffer {:?} will fail: {cause}", registration.name));
            });
            let buffer = ClientBuffer {
                index: registration.index,
                address: registration.address,
                bytes,
                memory: memory.ok().map(Rc::new),
            };
            self.polled.path.borrow_mut().buffers.insert(buffer);
            self.end_turn();
        } else if self.polled.path.borrow().ring.is_some() {
            return Err(Ended::OutOfTurn);
        } else {
            let ring = self.map(registration, bytes.min(gusli_wire::RING_BYTES as u64)).await?;
            Rings::new(ring.memory()).check()?;
            self.polled.path.borrow_mut().ring = Some(ring);
        }
        Ok(Message::RegisterReply(registration.accepted()))
    }

    fn end_turn(&mut self) {
        if let Some(turn) = self.turn.take() {
            self.shared.admission.leave(turn);
        }
    }

    fn publish_status(&mut self) {
        let path = self.polled.path.borrow();
        self.status.buffers = path.buffers.iter().len();
        self.status.buffer_bytes =
            path.buffers.iter().filter(|buffer| buffer.memory.is_some()).map(|buffer| buffer.bytes).sum();
        self.shared.sessions.lock().unwrap().insert(self.status.id, self.status.clone());
    }
}

async fn run_session<D: Device>(
    shared: &Shared<D>,
    connection: &Rc<Connection>,
    export: Arc<Export<D>>,
    client: Text<8>,
    stop: &StopToken,
) -> Result<Message, Ended> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let path = RefCell::new(DataPath::new(export.clone(), export.device.channel()?));
    let polled = Rc::new(Polled { path, connection: connection.clone(), watcher: Cell::new(None) });
    let _polling = register_poller(polled.clone());
    let (id, Peer { pid, uid }) = (NEXT_ID.fetch_add(1, Relaxed), connection.peer);
    let status = SessionStatus {
        id,
        export: export.config.id.clone(),
        client: client.lossy(),
        pid,
        uid,
        buffers: 0,
        buffer_bytes: 0,
    };
    let mut session = Session { shared, connection, export, polled, status, turn: None };

    let outcome = stop.or_stop(session.converse()).await.unwrap_or(Err(Ended::Quietly));
    session.end_turn();
    // The client learns of the end only when nothing will touch its memory again.
    session.polled.path.borrow_mut().draining = true;
    session.polled.until(|path| path.is_idle().then_some(())).await;
    shared.sessions.lock().unwrap().remove(&id);
    outcome
}

async fn converse<D: Device>(
    shared: &Shared<D>,
    path: &PathBuf,
    stream: UnixStream,
    stop: &StopToken,
) -> io::Result<()> {
    let peer = crate::peer::peer_of(&stream)?;
    let connection = Rc::new(Connection {
        socket: Async::new(stream)?,
        peer,
        received: RefCell::default(),
        log_lines: Cell::new(0),
    });
    let step = async || match stop.or_stop(connection.receive()).await.ok_or(Ended::Quietly)?? {
        Message::Hello { cookie, client, device } => {
            let (export, deleted) = shared.find(path, &device.lossy()).ok_or(Ended::NoSuchExport(device))?;
            if !export.config.accepts(cookie) {
                return Err(Ended::WrongCookie(device));
            }
            let reply = run_session(shared, &connection, export, client, &deleted).await?;
            drop(deleted);
            connection.send(reply).await
        }
        other => connection.answer_common(other).await,
    };
    loop {
        match step().await {
            Ok(()) => {}
            Err(Ended::Quietly) => return Ok(()),
            Err(cause) => {
                log::warn!("Gusli client {} was disconnected: {cause}", peer.pid);
                return Ok(());
            }
        }
    }
}

pub(crate) async fn serve<D: Device>(shared: Arc<Shared<D>>, path: PathBuf, stream: UnixStream, stop: StopToken) {
    if shared.connections.fetch_add(1, Relaxed) >= CONNECTIONS_MAX {
        log::warn!("a Gusli client was turned away: the limit is {CONNECTIONS_MAX} connections");
    } else if let Err(error) = converse(&shared, &path, stream, &stop).await {
        log::warn!("a Gusli client was turned away: {error}");
    }
    shared.connections.fetch_sub(1, Relaxed);
}
