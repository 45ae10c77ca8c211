//! The server's socket, and the memory that it has been granted.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_lock::Semaphore;
use gusli_wire::SharedMemory;
use kantele_runtime::descriptors::{Peer, is_reserved};
use kantele_runtime::{Async, Direction, Helper, Stop, StopToken, spawn, timeout, to_usize, unix_socket};
use rustix::fs::SealFlags;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};
use serde::{Deserialize, Serialize};

use super::{GREETING_BYTES, MAGIC};
use crate::Engine;

/// For each socket. Further clients are refused.
const CONNECTIONS_MAX: usize = 8192;
/// Mappings cost address space, of which the process has 128 TiB.
const GRANTED_BYTES_MAX: u64 = 32 << 40;
const GRANT_BYTES_MAX: u64 = 2 << 40;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ListenerConfig {
    pub socket: PathBuf,
    /// In octal. Without it, the umask decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub socket_mode: Option<String>,
}

pub(super) struct Granted {
    pub memory: SharedMemory,
    pub is_revoked: AtomicBool,
    access_key: Vec<u8>,
}

/// The token keeps the client from learning that its memory is free.
#[derive(Clone)]
pub(crate) struct Hold(
    pub(super) Arc<Granted>,
    #[expect(dead_code, reason = "it is only held")] StopToken,
);

#[derive(Default)]
pub(crate) struct Grants {
    by_id: Mutex<HashMap<u128, Hold>>,
    pub sockets: Mutex<Vec<PathBuf>>,
}

impl Grants {
    pub fn find(&self, id: u128, access_key: &str) -> Option<Hold> {
        self.by_id
            .lock()
            .unwrap()
            .get(&id)
            .filter(|hold| hold.0.access_key == access_key.as_bytes())
            .cloned()
    }

    fn add(&self, file: &File, access_key: &[u8], transfers: StopToken) -> io::Result<u128> {
        // Touching any other kind of file can raise SIGBUS, or wait for ever. That goes for huge pages too.
        let is_sealed = rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !is_sealed || !kantele_runtime::is_in_memory(file) {
            return Err(io::Error::other(
                "the file is not a memfd of ordinary pages with F_SEAL_SHRINK",
            ));
        }
        let granted: u64 = self
            .by_id
            .lock()
            .unwrap()
            .values()
            .map(|hold| hold.0.memory.bytes() as u64)
            .sum();
        let bytes = Some(file.metadata()?.len())
            .filter(|bytes| (1..=GRANT_BYTES_MAX.min(GRANTED_BYTES_MAX.saturating_sub(granted))).contains(bytes));
        let bytes =
            bytes.ok_or_else(|| io::Error::other("the file is empty, or too much memory has been handed over"))?;
        let (memory, id) = (SharedMemory::map(file.as_fd(), to_usize(bytes))?, crate::random_id()?);
        let granted = Granted {
            memory,
            is_revoked: AtomicBool::new(false),
            access_key: access_key.into(),
        };
        self.by_id
            .lock()
            .unwrap()
            .insert(id, Hold(Arc::new(granted), transfers));
        Ok(id)
    }
}

fn read_greeting(connection: &UnixStream) -> io::Result<(File, Vec<u8>)> {
    let (mut greeting, mut space) = (
        [0; GREETING_BYTES],
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
    );
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let count = rustix::net::recvmsg(
        connection,
        &mut [IoSliceMut::new(&mut greeting)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?
    .bytes;
    let file = control.drain().find_map(|message| {
        if let RecvAncillaryMessage::ScmRights(mut files) = message {
            files.next()
        } else {
            None
        }
    });
    let access_key = greeting
        .strip_prefix(MAGIC)
        .filter(|_| count == GREETING_BYTES)
        .and_then(|rest| rest.split(|&byte| byte == 0).next());
    file.map(File::from)
        .zip(access_key.map(Vec::from))
        .ok_or_else(|| io::Error::other("the greeting is malformed, or came with no file"))
}

/// A new socket has room for it.
fn answer(connection: &UnixStream, line: &str) {
    let _ = rustix::net::send(
        connection,
        format!("{line}\n").as_bytes(),
        SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
    );
}

async fn serve(connection: Async<UnixStream>, grants: Arc<Grants>, helper: Helper, stop: StopToken) -> Option<()> {
    let transfers = Stop::default();
    let greeting = stop
        .or_stop(timeout(GREETING_TIMEOUT, connection.io(Direction::Read, read_greeting)))
        .await?
        .ok()?;
    let (shared, token) = (grants.clone(), transfers.token());
    // Mapping, unmapping and closing a stranger's file can all take long.
    let added = helper
        .run(move || greeting.and_then(|(file, access_key)| shared.add(&file, &access_key, token)))
        .await;
    let id = added
        .inspect_err(|cause| answer(connection.get(), &format!("!{cause}")))
        .ok()?;
    answer(connection.get(), &format!("{id:032x}"));
    stop.or_stop(connection.io(Direction::Read, |mut stream| stream.read(&mut [0])))
        .await;
    let granted = grants.by_id.lock().unwrap().remove(&id)?.0.clone();
    granted.is_revoked.store(true, Ordering::Relaxed);
    transfers.stop().await;
    helper.detach(|| drop(granted));
    Some(())
}

pub struct Listener {
    pub config: ListenerConfig,
    /// As clients are told it.
    pub path: PathBuf,
    grants: Arc<Grants>,
    connections: Stop,
}

impl Listener {
    pub fn start(config: ListenerConfig, engine: &Engine) -> io::Result<Self> {
        let mode = config
            .socket_mode
            .as_deref()
            .map(unix_socket::parse_mode)
            .transpose()
            .map_err(io::Error::other)?;
        let (path, helper) = (unix_socket::canonical(&config.socket)?, Helper::new("shm-mapper")?);
        let socket = Async::new(unix_socket::listen(&config.socket, mode)?)?;
        log::info!("S3 takes shared memory on {path:?}");
        engine.grants.sockets.lock().unwrap().push(path.clone());
        let this = Self {
            config,
            path,
            grants: engine.grants.clone(),
            connections: Stop::default(),
        };
        let (grants, stop, places) = (
            this.grants.clone(),
            this.connections.token(),
            Arc::new(Semaphore::new(CONNECTIONS_MAX)),
        );
        spawn(async move {
            while let Some((connection, _)) = stop.or_stop(socket.accept(UnixListener::accept)).await {
                let Some(place) = places
                    .try_acquire_arc()
                    .filter(|_| !is_reserved(&connection, Peer::Local))
                else {
                    answer(&connection, "!there are too many connections");
                    continue;
                };
                let served = Async::new(connection)
                    .map(|connection| serve(connection, grants.clone(), helper.clone(), stop.clone()));
                spawn(async move { (served.ok()?.await, place).0 }).detach();
            }
        })
        .detach();
        Ok(this)
    }

    /// Transfers that are running fail.
    pub async fn stop(self) {
        self.grants.sockets.lock().unwrap().retain(|path| *path != self.path);
        unix_socket::remove(&self.path);
        self.connections.stop().await;
    }
}
