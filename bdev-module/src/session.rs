//! One connection's control messages.
//!
//! The stock client aborts on a refusal, and takes a closed connection badly at any time but the hello. So a hello is
//! refused by closing; a buffer is refused by failing its I/O; and a session is ended only when it cannot go on.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::Instant;

use futures_util::future::{Either, select};
use gusli_wire::{DeviceDescription, IN_FLIGHT_MAX, LOCK_FREE_RING_BYTES, Message, RING_BYTES, Registration, Text};
use kantele_runtime::{Device, Poller, StopToken, register_poller};
use serde::Serialize;

use crate::admission::{STOCK_NAME_PREFIX, Turn};
use crate::buffers::{BUFFERS_PER_SESSION_MAX, ClientBuffer, ClientMemory};
use crate::connection::{Accepted, Connection, Ended};
use crate::data_path::DataPath;
use crate::export::Export;
use crate::listener::Endpoint;
use crate::mapping::Source;
use crate::peer::{self, Peer};
use crate::proof::Unproven;
use crate::rings::SessionRings;
use crate::server::Shared;

const UNKNOWN_PID: i32 = -1;

#[derive(Clone, Serialize)]
pub struct SessionStatus {
    pub id: u64,
    pub export: String,
    pub client: String,
    pub pid: i32,
    pub uid: u32,
    /// Whether it speaks the lock-free extension.
    pub extended: bool,
    pub buffers: usize,
    pub buffer_bytes: u64,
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
        // If the socket is full, the client has doorbells enough to wake it.
        let worked = path.poll(now, || drop(self.connection.try_send(Message::Completed)));
        if let Some(watcher) = (path.broken.is_some() || path.draining)
            .then(|| self.watcher.take())
            .flatten()
        {
            watcher.wake();
        }
        worked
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
        let is_extended = self.status.extended;
        if !is_extended {
            self.turn = Some(self.shared.admission.enter(self.connection.peer.pid).await);
        }
        let info = self.export.device.info();
        let (name, block_bytes, blocks) = (Text::clipped(&info.name), info.block_bytes, info.blocks);
        let mut reply = Message::HelloReply(DeviceDescription {
            name,
            block_bytes,
            blocks,
            in_flight_max: IN_FLIGHT_MAX,
            is_extended,
        });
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
        match select(
            pin!(self.polled.until(|path| path.broken)),
            pin!(self.connection.receive(true)),
        )
        .await
        {
            Either::Left((broken, _)) => Err(broken.into()),
            Either::Right((message, _)) => message,
        }
    }

    async fn map(&self, source: Source, bytes: u64, device: Option<D>) -> Result<ClientMemory, Unproven> {
        if self.status.buffers >= BUFFERS_PER_SESSION_MAX {
            return Err(Unproven::Limit("a session's buffers"));
        }
        let (mappings, peer) = (self.shared.mappings.clone(), self.connection.peer);
        self.shared
            .mappings
            .helper
            .run(move || mappings.map(peer, source, bytes, device))
            .await
            .map(Rc::new)
    }

    async fn register(&mut self, registration: Registration) -> Result<Message, Ended> {
        let (device, is_extended) = (&self.export.device, self.status.extended);
        let source = if is_extended {
            Source::Passed(self.connection.take_file()?)
        } else {
            Source::Named(registration)
        };
        if registration.is_data {
            let bytes = u64::from(registration.blocks) * u64::from(device.info().block_bytes);
            let memory = self
                .map(source, bytes, Some(device.clone()))
                .await
                .inspect_err(|cause| {
                    self.connection.log(
                        log::Level::Warn,
                        format_args!("I/O on buffer {:?} will fail: {cause}", registration.name),
                    );
                });
            if is_extended && memory.is_err() {
                return Ok(Message::RegisterReply(registration.refused()));
            }
            let buffer = ClientBuffer {
                index: registration.index,
                address: registration.address,
                bytes,
                memory: memory.ok(),
            };
            self.polled.path.borrow_mut().buffers.insert(buffer);
            if self.end_turn() {
                self.shared.admission.wait_for_others().await;
            }
        } else if self.polled.path.borrow().rings.is_some() {
            return Err(Ended::OutOfTurn);
        } else {
            let memory = self
                .map(
                    source,
                    if is_extended { LOCK_FREE_RING_BYTES } else { RING_BYTES } as u64,
                    None,
                )
                .await?;
            self.polled.path.borrow_mut().rings = Some(SessionRings::new(memory, is_extended)?);
            if !registration.name.as_bytes().starts_with(STOCK_NAME_PREFIX) {
                self.end_turn();
            }
        }
        Ok(Message::RegisterReply(registration.accepted()))
    }

    /// Returns whether it had one.
    fn end_turn(&mut self) -> bool {
        self.turn.take().map(|turn| self.shared.admission.leave(turn)).is_some()
    }

    fn publish_status(&mut self) {
        let path = self.polled.path.borrow();
        self.status.buffers = path.buffers.iter().len();
        self.status.buffer_bytes = path
            .buffers
            .iter()
            .filter(|buffer| buffer.memory.is_some())
            .map(|buffer| buffer.bytes)
            .sum();
        self.shared
            .sessions
            .lock()
            .unwrap()
            .insert(self.status.id, self.status.clone());
    }
}

async fn run_session<D: Device>(
    shared: &Shared<D>,
    connection: &Rc<Connection>,
    export: Arc<Export<D>>,
    client: Text<8>,
    extended: bool,
    stop: &StopToken,
) -> Result<Message, Ended> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let (id, Peer { pid, uid }) = (NEXT_ID.fetch_add(1, Relaxed), connection.peer);
    let path = RefCell::new(DataPath::new(
        export.clone(),
        export.device.channel()?,
        export.counts.join(id),
    ));
    let polled = Rc::new(Polled {
        path,
        connection: connection.clone(),
        watcher: Cell::new(None),
    });
    let _polling = register_poller(polled.clone());
    let ended = shared.endings.lock().unwrap().entry(id).or_default().token();
    let status = SessionStatus {
        id,
        export: export.config.id.clone(),
        client: client.lossy(),
        pid,
        uid,
        extended,
        buffers: 0,
        buffer_bytes: 0,
    };
    let mut session = Session {
        shared,
        connection,
        export,
        polled,
        status,
        turn: None,
    };

    let outcome = stop
        .or_stop(ended.or_stop(session.converse()))
        .await
        .flatten()
        .unwrap_or(Err(Ended::Quietly));
    session.end_turn();
    // The client learns of the end only when nothing will touch its memory again.
    session.polled.path.borrow_mut().draining = true;
    session.polled.until(|path| path.is_idle().then_some(())).await;
    shared.sessions.lock().unwrap().remove(&id);
    shared.endings.lock().unwrap().remove(&id);
    session.export.counts.leave(id);
    outcome
}

async fn identify<D>(shared: &Shared<D>, Accepted { socket, endpoint, .. }: &Accepted) -> io::Result<Peer> {
    let protocol = match endpoint {
        Endpoint::Unix(_) => return peer::of_unix_socket(socket),
        Endpoint::Tcp(_) => "tcp",
        Endpoint::Udp(_) => "udp",
    };
    let remote = SocketAddr::try_from(rustix::net::getpeername(socket)?.ok_or(io::ErrorKind::NotConnected)?)?;
    let own = SocketAddr::try_from(rustix::net::getsockname(socket)?)?;
    // Until their processes are known, such connections count as those of one.
    let _claim = shared
        .connections
        .claim(UNKNOWN_PID, 1)
        .ok_or_else(|| io::Error::other("too many are waiting"))?;
    shared
        .mappings
        .helper
        .run(move || peer::of_ip_socket(protocol, remote, own))
        .await
}

async fn converse<D: Device>(shared: &Shared<D>, accepted: Accepted, stop: &StopToken) -> io::Result<()> {
    let peer = identify(shared, &accepted).await?;
    let connection = Rc::new(Connection::new(accepted, peer)?);
    let too_many = || io::Error::other("its process, or all together, have too many connections");
    let _claim = shared.connections.claim(peer.pid, 1).ok_or_else(too_many)?;
    let step = async || match stop.or_stop(connection.receive(false)).await.ok_or(Ended::Quietly)?? {
        Message::Hello {
            cookie,
            client,
            device,
            offers_extension,
        } => {
            let (export, deleted) = shared
                .find(&connection.endpoint, &device.lossy())
                .ok_or(Ended::NoSuchExport(device))?;
            if export
                .config
                .allowed_uids
                .as_ref()
                .is_some_and(|uids| !uids.contains(&peer.uid))
            {
                return Err(Ended::WrongUser(device, peer.uid));
            } else if !export.config.accepts(cookie) {
                return Err(Ended::WrongCookie(device));
            }
            // Only a Unix socket can carry files.
            let is_extended = offers_extension && matches!(connection.endpoint, Endpoint::Unix(_));
            let reply = run_session(shared, &connection, export, client, is_extended, &deleted).await?;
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

pub(crate) async fn serve<D: Device>(shared: Arc<Shared<D>>, accepted: Accepted, stop: StopToken) {
    if let Err(error) = converse(&shared, accepted, &stop).await {
        log::warn!("a Gusli client was turned away: {error}");
    }
}
