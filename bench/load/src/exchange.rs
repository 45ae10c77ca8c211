//! A prepared HTTP request or JSON-RPC call, made in short steps, once or again and again.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

/// The most that one step sends or receives.
const SLICE_BYTES: usize = 16 << 10;
/// So much of an answer is kept. It has the status, and any error.
const KEPT_BYTES_MAX: usize = 2048;
const ANSWER_TIME_MAX: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct ExchangeArguments {
    /// A file with the request as it goes on the wire. An HTTP request must say "connection: close"
    request: PathBuf,
    /// An HTTP server, as IP:PORT
    #[arg(long, required_unless_present = "rpc_socket")]
    address: Option<SocketAddr>,
    /// The socket of a JSON-RPC server
    #[arg(long, conflicts_with = "address")]
    rpc_socket: Option<PathBuf>,
    /// Make the request once. The reads go on for --seconds after its answer, since the work may go on too
    #[arg(long)]
    pub once: bool,
}

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

/// The request, on a connection of its own.
struct Attempt {
    stream: Box<dyn Stream>,
    began: Instant,
    sent_bytes: usize,
    start_of_answer: Vec<u8>,
}

pub struct Exchange<'a> {
    arguments: &'a ExchangeArguments,
    request: Vec<u8>,
    attempt: Option<Attempt>,
    scratch: Vec<u8>,
    pub answers: usize,
}

fn check_answer(start: &[u8], is_rpc: bool) -> anyhow::Result<()> {
    let text = String::from_utf8_lossy(start);
    let is_success = if is_rpc {
        text.contains(r#""result":"#)
    } else {
        // S3 can report an error after the status 200.
        text.starts_with("HTTP/1.1 2") && !text.contains("<Error>")
    };
    ensure!(is_success, "the request has failed: {text}");
    Ok(())
}

impl<'a> Exchange<'a> {
    pub fn new(arguments: &'a ExchangeArguments) -> anyhow::Result<Self> {
        let path = &arguments.request;
        Ok(Self {
            arguments,
            request: std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?,
            attempt: None,
            scratch: vec![0; SLICE_BYTES],
            answers: 0,
        })
    }

    fn connect(&self) -> std::io::Result<Box<dyn Stream>> {
        if let Some(path) = &self.arguments.rpc_socket {
            let stream = UnixStream::connect(path)?;
            stream.set_nonblocking(true)?;
            return Ok(Box::new(stream));
        }
        let stream = TcpStream::connect(self.arguments.address.expect("clap asks for a socket or an address"))?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Box::new(stream))
    }

    /// Whether the request is to be made once, and has not been answered.
    pub fn awaits_only_answer(&self) -> bool {
        self.arguments.once && self.answers == 0
    }

    /// Connects, sends a slice or receives one.
    pub fn step(&mut self) -> anyhow::Result<()> {
        if self.arguments.once && self.answers > 0 {
            return Ok(());
        }
        let Some(attempt) = &mut self.attempt else {
            self.attempt = Some(Attempt {
                stream: self.connect().context("cannot connect")?,
                began: Instant::now(),
                sent_bytes: 0,
                start_of_answer: Vec::new(),
            });
            return Ok(());
        };
        ensure!(
            attempt.began.elapsed() < ANSWER_TIME_MAX,
            "the request has not been answered"
        );
        let is_rpc = self.arguments.rpc_socket.is_some();
        match attempt.step(&self.request, &mut self.scratch, is_rpc) {
            Ok(true) => {
                check_answer(&attempt.start_of_answer, is_rpc)?;
                self.attempt = None;
                self.answers += 1;
            }
            Ok(false) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error).context("the request has failed"),
        }
        Ok(())
    }

    /// Waits for the answer to the request in flight.
    pub fn drain(&mut self) -> anyhow::Result<()> {
        while self.attempt.is_some() {
            self.step()?;
        }
        Ok(())
    }
}

impl Attempt {
    /// Returns whether the answer has ended: an HTTP server then hangs up, and an RPC server ends its only line.
    fn step(&mut self, request: &[u8], scratch: &mut [u8], is_rpc: bool) -> std::io::Result<bool> {
        let unsent = &request[self.sent_bytes..];
        if !unsent.is_empty() {
            self.sent_bytes += self.stream.write(&unsent[..unsent.len().min(SLICE_BYTES)])?;
            return Ok(false);
        }
        let count = self.stream.read(scratch)?;
        let received = &scratch[..count];
        let room = KEPT_BYTES_MAX - self.start_of_answer.len();
        self.start_of_answer.extend(&received[..count.min(room)]);
        match (is_rpc, count) {
            (true, 0) => Err(ErrorKind::UnexpectedEof.into()),
            (true, _) => Ok(received.ends_with(b"\n")),
            (false, _) => Ok(count == 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::check_answer;

    #[test]
    fn only_a_success_passes() {
        assert!(check_answer(b"HTTP/1.1 204 No Content\r\n\r\n", false).is_ok());
        assert!(check_answer(b"HTTP/1.1 403 Forbidden\r\n\r\n", false).is_err());
        assert!(check_answer(b"HTTP/1.1 200 OK\r\n\r\n<Error></Error>", false).is_err());
        assert!(check_answer(b"", false).is_err());
        assert!(check_answer(br#"{"jsonrpc":"2.0","id":1,"result":true}"#, true).is_ok());
        assert!(check_answer(br#"{"jsonrpc":"2.0","id":1,"error":{}}"#, true).is_err());
    }
}
