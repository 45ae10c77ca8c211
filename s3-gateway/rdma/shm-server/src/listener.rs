//! The socket on which clients hand their memory over.
//!
//! Invariants:
//! - A grant lasts as long as its connection, and the connection is closed only once no transfer uses the memory.
//! - A client's memory is mapped and unmapped on a helper thread, since either can take long.

use std::fs::File;
use std::io::{self, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_lock::Semaphore;
use kantele_runtime::descriptors::{Peer, is_reserved};
use kantele_runtime::{Async, Direction, Helper, Stop, StopToken, spawn, timeout, to_usize, unix_socket};
use kantele_shm::protocol::{Answer, GREETING_BYTES, Version, parse_greeting};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recvmsg, send};
use serde::{Deserialize, Serialize};

use crate::client_memory::Budgets;
use crate::grants::{Grants, Greeting};

/// For each socket. Further clients are refused.
const CONNECTIONS_MAX: usize = 8192;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ShmListenerConfig {
    pub socket: PathBuf,
    /// The socket's permissions, in octal. Without them, the umask decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub socket_mode: Option<String>,
    /// How much of the clients' memory stays mapped, and how much of it the target allocates. Without a value, each
    /// is a quarter of the memory that the process may use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_memory_mib: Option<u32>,
}

fn read_greeting(connection: &UnixStream) -> io::Result<Greeting> {
    let mut bytes = [0; GREETING_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let slices = &mut [IoSliceMut::new(&mut bytes)];
    let count = recvmsg(connection, slices, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;

    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received.map(File::from));
        }
    }
    let mut files = files.into_iter();
    let malformed = || io::Error::other("the greeting is malformed, or came with no file");
    let (version, access_key) = parse_greeting(&bytes[..count]).ok_or_else(malformed)?;
    let file = files.next().ok_or_else(malformed)?;
    let fence = match version {
        Version::Sealed => None,
        Version::Fenced => Some(files.next().ok_or_else(malformed)?),
    };
    Ok(Greeting {
        file,
        fence,
        access_key: access_key.into(),
    })
}

fn answer(connection: &UnixStream, answer: &Answer) {
    // A new socket has room for the line, so this fails only if the client has gone.
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    let _ = send(connection, answer.to_line().as_bytes(), flags);
}

/// What the connections of one socket have in common.
#[derive(Clone)]
struct Reception {
    grants: Arc<Grants>,
    budgets: Arc<Budgets>,
    mapper: Helper,
    stop: StopToken,
}

impl Reception {
    async fn accept_until_stopped(self, socket: Async<UnixListener>) {
        let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
        while let Some((connection, _)) = self.stop.or_stop(socket.accept(UnixListener::accept)).await {
            let place = places.try_acquire_arc();
            if place.is_none() || is_reserved(&connection, Peer::Local) {
                answer(&connection, &Answer::Refused("there are too many connections".into()));
                continue;
            }
            let Ok(connection) = Async::new(connection) else {
                continue;
            };
            let reception = self.clone();
            let serving = spawn(async move {
                reception.serve(connection).await;
                drop(place);
            });
            serving.detach();
        }
    }

    async fn serve(&self, connection: Async<UnixStream>) {
        let greeting = timeout(GREETING_TIMEOUT, connection.io(Direction::Read, read_greeting));
        let Some(Ok(greeting)) = self.stop.or_stop(greeting).await else {
            return;
        };
        let transfers = Stop::default();
        let id = match self.grant(greeting, transfers.token()).await {
            Ok(id) => id,
            Err(cause) => return answer(connection.get(), &Answer::Refused(cause.to_string())),
        };
        answer(connection.get(), &Answer::Granted(id));

        // Whatever the client does next ends the grant.
        let ended = connection.io(Direction::Read, |mut stream| stream.read(&mut [0]));
        self.stop.or_stop(ended).await;

        let memory = self.grants.revoke(id);
        transfers.stop().await;
        self.mapper.detach(|| drop(memory));
    }

    async fn grant(&self, greeting: io::Result<Greeting>, in_use: StopToken) -> io::Result<u128> {
        let greeting = greeting?;
        let grants = self.grants.clone();
        let budgets = self.budgets.clone();
        // The helper also closes the file: with a stranger's file, even that can take long.
        self.mapper.run(move || grants.add(greeting, budgets, in_use)).await
    }
}

pub struct ShmListener {
    pub config: ShmListenerConfig,
    /// The socket's path, as clients are told it.
    pub path: PathBuf,
    grants: Arc<Grants>,
    connections: Stop,
}

impl ShmListener {
    /// `usable_bytes` is the memory that the process may use.
    pub fn start(config: ShmListenerConfig, grants: Arc<Grants>, usable_bytes: u64) -> io::Result<Self> {
        let mode = match &config.socket_mode {
            Some(text) => Some(unix_socket::parse_mode(text).map_err(io::Error::other)?),
            None => None,
        };
        let budget_bytes = match config.client_memory_mib {
            Some(mib) => u64::from(mib) << 20,
            None => usable_bytes / 4,
        };
        gusli_wire::install_sigbus_handler();
        let path = unix_socket::canonical(&config.socket)?;
        let connections = Stop::default();
        let reception = Reception {
            grants: grants.clone(),
            budgets: Budgets::new(to_usize(budget_bytes)),
            mapper: Helper::new("shm-mapper")?,
            stop: connections.token(),
        };
        let socket = Async::new(unix_socket::listen(&config.socket, mode)?)?;

        log::info!("S3 takes shared memory on {path:?}");
        grants.add_socket(path.clone());
        spawn(reception.accept_until_stopped(socket)).detach();
        Ok(Self {
            config,
            path,
            grants,
            connections,
        })
    }

    /// Closes the socket, and ends its grants. Transfers that are running fail.
    pub async fn stop(self) {
        self.grants.remove_socket(&self.path);
        unix_socket::remove(&self.path);
        self.connections.stop().await;
    }
}
