//! Memory that the driver has handed to the gateway, for payloads that move by a token.

use std::fs::File;
use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tempfile::TempDir;

use super::server::Server;
use super::values::OWNER;

pub const WINDOW_BYTES: usize = 1 << 20;
const GREETING_MAGIC: &str = "KANTSHM1";
const GREETING_BYTES: usize = GREETING_MAGIC.len() + 128;

/// Shared memory that only the user [`OWNER`] may name.
pub struct Window {
    memory: File,
    /// The grant's id, in hex.
    id: String,
    /// The grant lasts as long as this connection.
    _connection: UnixStream,
    /// The folder of the gateway's socket.
    _folder: TempDir,
}

impl Window {
    pub fn hand_over(server: &mut Server) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("shm");
        server.listen_for_shared_memory(&socket);

        let memory = File::from(rustix::fs::memfd_create("window", MemfdFlags::ALLOW_SEALING).unwrap());
        memory.set_len(WINDOW_BYTES as u64).unwrap();
        rustix::fs::fcntl_add_seals(&memory, SealFlags::SHRINK).unwrap();

        let mut connection = UnixStream::connect(socket).unwrap();
        send_greeting(&connection, &memory);
        connection.set_nonblocking(true).unwrap();
        let mut answer = Vec::new();
        server.run_until("the id of a grant", || {
            // This ends with an error when nothing more has arrived.
            let _ = connection.read_to_end(&mut answer);
            answer.ends_with(b"\n").then_some(())
        });
        let id = String::from_utf8(answer).unwrap().trim_end().to_owned();
        assert!(!id.starts_with('!'), "the memory was refused: {id}");
        Self {
            memory,
            id,
            _connection: connection,
            _folder: folder,
        }
    }

    /// The token for a range of the memory. The range need not be inside the memory.
    pub fn token(&self, offset: usize, bytes: usize) -> String {
        format!("shm:{}:{offset:016x}:{bytes:016x}", self.id)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.memory.write_all_at(bytes, offset as u64).unwrap();
    }

    pub fn read(&self, offset: usize, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.memory.read_exact_at(&mut bytes, offset as u64).unwrap();
        bytes
    }
}

fn send_greeting(connection: &UnixStream, memory: &File) {
    let mut greeting = format!("{GREETING_MAGIC}{OWNER}").into_bytes();
    greeting.resize(GREETING_BYTES, 0);
    let files = [memory.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(
        connection,
        &[IoSlice::new(&greeting)],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .unwrap();
}
