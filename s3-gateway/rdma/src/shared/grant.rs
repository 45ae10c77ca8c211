//! The client's side.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use gusli_wire::SharedMemory;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::{GREETING_BYTES, MAGIC};
use crate::token::hex_field;

const ANSWER_BYTES_MAX: u64 = 256;

/// Zeroed memory that cannot shrink.
pub struct SealedMemory {
    file: File,
    memory: SharedMemory,
}

impl SealedMemory {
    pub fn new(bytes: usize) -> io::Result<Self> {
        let file = File::from(rustix::fs::memfd_create(
            "kantele-s3",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        file.set_len(bytes.max(1) as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Self {
            memory: SharedMemory::map(file.as_fd(), bytes.max(1))?,
            file,
        })
    }

    pub fn start(&self) -> *mut u8 {
        self.memory.span(0, 0)
    }
}

pub struct Grant {
    pub id: u128,
    connection: UnixStream,
}

impl Grant {
    pub fn new(socket: &Path, memory: &SealedMemory, access_key: &str, timeout: Duration) -> io::Result<Self> {
        let (connection, mut greeting) = (UnixStream::connect(socket)?, [MAGIC, access_key.as_bytes()].concat());
        connection.set_read_timeout(Some(timeout))?;
        greeting.resize(GREETING_BYTES, 0);
        let (mut space, files) = (
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
            [memory.file.as_fd()],
        );
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg(
            &connection,
            &[IoSlice::new(&greeting)],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        let mut answer = String::new();
        BufReader::new((&connection).take(ANSWER_BYTES_MAX)).read_line(&mut answer)?;
        let refused = |_| {
            io::Error::other(
                answer
                    .trim_end()
                    .strip_prefix('!')
                    .unwrap_or("it hung up")
                    .escape_debug()
                    .to_string(),
            )
        };
        Ok(Self {
            id: hex_field(answer.trim_end(), 32).map_err(refused)?,
            connection,
        })
    }

    /// Returns whether the server has confirmed, in time, that it is done with the memory.
    pub fn revoke(mut self) -> bool {
        let _ = self.connection.shutdown(std::net::Shutdown::Write);
        self.connection.read(&mut [0]).map_or_else(
            |error| error.kind() == io::ErrorKind::ConnectionReset,
            |count| count == 0,
        )
    }
}
