//! The command `serve`: the limit for large GETs and PUTs.
//!
//! It goes round its objects, whatever the path. A GET is sent straight from an object's memory, and a PUT is received
//! straight into it. Nothing is checked, hashed or looked up.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};

const LISTENER: Token = Token(usize::MAX);
/// The most that one system call moves. Smaller slices are slower, and larger ones no faster.
const SLICE_BYTES: usize = 1 << 20;
const HEAD_BYTES_MAX: usize = 4096;
const END_OF_HEAD: &[u8] = b"\r\n\r\n";

#[derive(clap::Args)]
pub struct BareArguments {
    /// On loopback. With 0, a free port is taken. The address is printed
    #[arg(long, default_value_t = 0)]
    port: u16,
    /// The bytes of each object, and of every PUT
    #[arg(long)]
    size: NonZeroUsize,
    #[arg(long)]
    objects: NonZeroUsize,
}

struct Objects {
    memory: Vec<u8>,
    object_bytes: usize,
    next_start: usize,
}

impl Objects {
    fn next_place(&mut self) -> Range<usize> {
        let place = self.next_start..self.next_start + self.object_bytes;
        self.next_start = place.end % self.memory.len();
        place
    }
}

/// What a connection is doing. A range is what is left to move, as a place in the objects' memory.
enum Phase {
    ReceivingHead(Vec<u8>),
    ReceivingBody(Range<usize>),
    SendingHead { unsent: Vec<u8>, body: Range<usize> },
    SendingBody(Range<usize>),
}

impl Phase {
    fn answering(body: Range<usize>) -> Self {
        let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len());
        Self::SendingHead {
            unsent: head.into_bytes(),
            body,
        }
    }

    /// What follows once `received` holds a whole head, and perhaps the start of a body.
    fn after_head(received: &[u8], objects: &mut Objects) -> Option<Self> {
        let end = received
            .windows(END_OF_HEAD.len())
            .position(|bytes| bytes == END_OF_HEAD)?;
        let mut place = objects.next_place();
        if received.starts_with(b"GET") {
            return Some(Self::answering(place));
        }
        let early = &received[end + END_OF_HEAD.len()..];
        let count = early.len().min(place.len());
        objects.memory[place.clone()][..count].copy_from_slice(&early[..count]);
        place.start += count;
        Some(Self::ReceivingBody(place))
    }
}

struct Connection {
    stream: TcpStream,
    phase: Phase,
    is_ready: bool,
}

fn read_some(stream: &mut TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
    match stream.read(buffer)? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        count => Ok(count),
    }
}

impl Connection {
    /// Makes at most one system call.
    fn step(&mut self, objects: &mut Objects) -> io::Result<()> {
        let first_slice = |place: &Range<usize>| place.start..place.end.min(place.start + SLICE_BYTES);
        match &mut self.phase {
            Phase::ReceivingHead(received) => {
                let mut buffer = [0; HEAD_BYTES_MAX];
                let room = HEAD_BYTES_MAX - received.len();
                let count = read_some(&mut self.stream, &mut buffer[..room])?;
                received.extend(&buffer[..count]);
                if let Some(next) = Phase::after_head(received, objects) {
                    self.phase = next;
                }
            }
            Phase::ReceivingBody(place) if place.start == place.end => self.phase = Phase::answering(0..0),
            Phase::ReceivingBody(place) => {
                place.start += read_some(&mut self.stream, &mut objects.memory[first_slice(place)])?;
            }
            Phase::SendingHead { unsent, body } => {
                let count = self.stream.write(unsent)?;
                unsent.drain(..count);
                if unsent.is_empty() {
                    self.phase = Phase::SendingBody(body.clone());
                }
            }
            Phase::SendingBody(place) if place.start == place.end => self.phase = Phase::ReceivingHead(Vec::new()),
            Phase::SendingBody(place) => place.start += self.stream.write(&objects.memory[first_slice(place)])?,
        }
        Ok(())
    }
}

struct BareServer {
    poll: Poll,
    listener: TcpListener,
    connections: HashMap<Token, Connection>,
    accepted: usize,
    /// The connections whose `is_ready` is set.
    ready: VecDeque<Token>,
}

impl BareServer {
    fn accept_all(&mut self) -> io::Result<()> {
        loop {
            let mut stream = match self.listener.accept() {
                Ok((stream, _address)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            };
            stream.set_nodelay(true)?;
            let token = Token(self.accepted);
            self.accepted += 1;
            let interest = Interest::READABLE | Interest::WRITABLE;
            self.poll.registry().register(&mut stream, token, interest)?;
            let connection = Connection {
                stream,
                phase: Phase::ReceivingHead(Vec::new()),
                is_ready: false,
            };
            self.connections.insert(token, connection);
        }
    }

    fn collect_events(&mut self, events: &mut Events) -> io::Result<()> {
        let timeout = (!self.ready.is_empty()).then_some(Duration::ZERO);
        match self.poll.poll(events, timeout) {
            // The benchmarks freeze a server while it waits for its turn.
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            other => other?,
        }
        for event in events.iter() {
            if event.token() == LISTENER {
                self.accept_all()?;
            } else if let Some(connection) = self.connections.get_mut(&event.token())
                && !connection.is_ready
            {
                connection.is_ready = true;
                self.ready.push_back(event.token());
            }
        }
        Ok(())
    }

    fn step_each_ready(&mut self, objects: &mut Objects) {
        self.ready.retain(|token| {
            let connection = self.connections.get_mut(token).expect("a ready connection is open");
            let Err(error) = connection.step(objects) else {
                return true;
            };
            connection.is_ready = false;
            if error.kind() != ErrorKind::WouldBlock {
                self.connections.remove(token);
            }
            false
        });
    }
}

/// Serves until the process is killed.
pub fn serve(arguments: &BareArguments) -> anyhow::Result<()> {
    let mut objects = Objects {
        memory: vec![0; arguments.size.get() * arguments.objects.get()],
        object_bytes: arguments.size.get(),
        next_start: 0,
    };
    // Pages that have never been written would all be one page of zeros.
    fastrand::fill(&mut objects.memory);

    let poll = Poll::new()?;
    let mut listener = TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, arguments.port)))?;
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    println!("{}", serde_json::json!({"address": listener.local_addr()?.to_string()}));
    let mut server = BareServer {
        poll,
        listener,
        connections: HashMap::new(),
        accepted: 0,
        ready: VecDeque::new(),
    };
    let mut events = Events::with_capacity(64);
    loop {
        server.collect_events(&mut events)?;
        server.step_each_ready(&mut objects);
    }
}
