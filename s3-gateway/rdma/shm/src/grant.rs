//! Handing memory to a server, and taking it back.

use std::io::{self, BufRead, BufReader, IoSlice, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::protocol::{Answer, greeting};
use crate::sealed_memory::SealedMemory;

const ANSWER_BYTES_MAX: u64 = 256;

/// A server's right to use some memory, for the requests of one access key.
pub struct Grant {
    /// How tokens name the memory.
    pub id: u128,
    connection: UnixStream,
}

impl Grant {
    /// Hands the memory over. The timeout is for the server's answer, now and in [`Grant::revoke`].
    pub fn new(socket: &Path, memory: &SealedMemory, access_key: &str, timeout: Duration) -> io::Result<Self> {
        let connection = UnixStream::connect(socket)?;
        connection.set_read_timeout(Some(timeout))?;
        send_greeting(&connection, memory, access_key)?;

        let mut line = String::new();
        BufReader::new((&connection).take(ANSWER_BYTES_MAX)).read_line(&mut line)?;
        match Answer::parse(&line) {
            Some(Answer::Granted(id)) => Ok(Self { id, connection }),
            Some(Answer::Refused(reason)) => Err(io::Error::other(reason.escape_debug().to_string())),
            None => Err(io::Error::other("it hung up")),
        }
    }

    /// Takes the memory back. Returns whether the server has confirmed, in time, that it is done with the memory.
    pub fn revoke(mut self) -> bool {
        // If the server has gone already, the read tells.
        let _ = self.connection.shutdown(Shutdown::Write);
        match self.connection.read(&mut [0]) {
            Ok(count) => count == 0,
            Err(error) => error.kind() == io::ErrorKind::ConnectionReset,
        }
    }
}

fn send_greeting(connection: &UnixStream, memory: &SealedMemory, access_key: &str) -> io::Result<()> {
    let files = [memory.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));

    let greeting = greeting(access_key);
    sendmsg(
        connection,
        &[IoSlice::new(&greeting)],
        &mut control,
        SendFlags::NOSIGNAL,
    )?;
    Ok(())
}
