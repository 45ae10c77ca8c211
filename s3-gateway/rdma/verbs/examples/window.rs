//! The passive end of a transfer, for tests that write their own requests: `window DEVICE IP FILE [dc]`.
//!
//! It registers the file, and prints a hipobj-rc-v3 token for all of it and the shim's record of a queue pair. Given
//! the server's record and sequence number on a line, it connects that queue pair. With `dc` the token is cuObject's.
#![expect(unsafe_code)]

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use gusli_wire::SharedMemory;
use kantele_token::{Endpoint, Peer, Token, Window, as_gid, hex_field};
use kantele_verbs::{Access, DEFAULT_DC_KEY, DcTarget, Device, Listener, QueuePair, Route};
use rustix::event::{PollFd, PollFlags, poll};

type Failure = Box<dyn std::error::Error>;

/// The sequence number from which the shim's queue pair sends.
const OWN_SEQUENCE: u32 = 1;

fn accept_for_ever(mut listener: Listener) {
    loop {
        // After a signal there is merely no event.
        let _ = poll(&mut [PollFd::new(&listener, PollFlags::IN)], None);
        listener.handle_events();
    }
}

fn pair(queue_pair: &QueuePair, line: &str) -> Result<(), Failure> {
    let (record, sequence) = line.split_once(' ').ok_or("give RECORD SEQUENCE")?;
    let server = Endpoint::parse(record)?;
    queue_pair.pair(server, hex_field(sequence, 6)?, OWN_SEQUENCE, Route::default())?;
    Ok(())
}

fn main() -> Result<(), Failure> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, device, ip, path, dialect @ ..] = &arguments[..] else {
        return Err("give DEVICE IP FILE [dc]".into());
    };
    let device = Device::open(device, None)?;
    let ip: IpAddr = ip.parse()?;

    let file = File::options().read(true).write(true).open(path)?;
    let bytes = file.metadata()?.len();
    let memory = SharedMemory::map(file.as_fd(), bytes.try_into()?)?;
    let start = memory.span(0, memory.bytes());
    // SAFETY: the mapping outlives the region, and this program never looks at it.
    let region = unsafe { device.register(start, memory.bytes(), Access::Remote) }?;
    let window = Window {
        address: start.addr() as u64,
        bytes,
        key: region.remote_key(),
    };

    let listener = Listener::bind(&device, SocketAddr::new(ip, 0))?;
    let queue_pair = QueuePair::unpaired(&device, Access::Remote, Route::default())?;
    let dc_target;
    let peer = if dialect == ["dc"] {
        dc_target = DcTarget::new(&device, as_gid(ip), DEFAULT_DC_KEY, Route::default())?;
        dc_target.peer
    } else {
        Peer::Dial(listener.address)
    };
    println!("{} {}", Token { peer, window }, queue_pair.endpoint(as_gid(ip)));

    std::thread::spawn(|| accept_for_ever(listener));
    for line in std::io::stdin().lines() {
        pair(&queue_pair, &line?)?;
        println!("paired");
    }
    Ok(())
}
