//! Handing memory to a server, and taking it back.

use std::io::{self, BufRead, BufReader, IoSlice, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::fence::{FENCE_BYTES, Fence};
use crate::protocol::{Answer, Version, greeting};
use crate::sealed_memory::sealed_file;

const ANSWER_BYTES_MAX: u64 = 256;

/// A server's right to use some memory, for the requests of one access key.
pub struct Grant {
    /// How tokens name the memory.
    pub id: u128,
    /// It never blocks.
    connection: UnixStream,
    /// Present from the protocol's second version on.
    fence: Option<Fence>,
    /// The process that made the grant. A child of it has the connection too.
    process: u32,
}

impl Grant {
    /// Hands all of a file over, on a new connection to the server's socket that does not block.
    /// `until_readable` waits for the server's answer, and may give up.
    pub fn new(
        connection: UnixStream,
        version: Version,
        file: BorrowedFd<'_>,
        access_key: &str,
        until_readable: impl FnOnce(BorrowedFd<'_>) -> io::Result<()>,
    ) -> io::Result<Self> {
        let greeting = greeting(version, access_key);
        let fence = match version {
            Version::Sealed => {
                send_with_files(&connection, &greeting, &[file])?;
                None
            }
            Version::Fenced => {
                let fence_file = sealed_file(FENCE_BYTES)?;
                send_with_files(&connection, &greeting, &[file, fence_file.as_fd()])?;
                Some(Fence::map(fence_file.as_fd())?)
            }
        };

        until_readable(connection.as_fd())?;
        let mut line = String::new();
        BufReader::new((&connection).take(ANSWER_BYTES_MAX)).read_line(&mut line)?;
        match Answer::parse(&line) {
            Some(Answer::Granted(id)) => Ok(Self {
                id,
                connection,
                fence,
                process: std::process::id(),
            }),
            Some(Answer::Refused(reason)) => Err(io::Error::other(reason.escape_debug().to_string())),
            None => Err(io::Error::other("it hung up")),
        }
    }

    /// Whether a revocation takes effect at once for uploads: the server stores nothing that it has read after one.
    pub fn is_fenced(&self) -> bool {
        self.fence.is_some()
    }

    /// Takes the memory back. The server may go on using it until it [has let go](Self::has_been_let_go).
    pub fn revoke(&self) {
        if let Some(fence) = &self.fence {
            fence.close();
        }
        // This fails only if the server has gone already.
        let _ = self.connection.shutdown(Shutdown::Write);
    }

    /// After a revocation: whether the server is done with the memory.
    pub fn has_been_let_go(&self) -> bool {
        if self.fence.as_ref().is_some_and(|fence| !fence.has_transfers()) {
            return true;
        }
        match (&self.connection).read(&mut [0]) {
            Ok(count) => count == 0,
            Err(error) => error.kind() == io::ErrorKind::ConnectionReset,
        }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        // Closing alone would leave the memory with the server for as long as a forked child lives.
        if self.process == std::process::id() {
            self.revoke();
        }
    }
}

fn send_with_files(connection: &UnixStream, message: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    sendmsg(connection, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}
