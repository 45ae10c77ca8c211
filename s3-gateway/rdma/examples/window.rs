//! The passive end of a transfer, for tests that write their own requests: `window DEVICE IP FILE [dc]`.
//!
//! It registers the file, and prints a hipobj-rc-v3 token for all of it and the shim's record of a queue pair. Given
//! the server's record and sequence number on a line, it connects that queue pair, whose own sequence number is 1.
//! With `dc` the token is cuObject's.
#![expect(unsafe_code)]

use std::net::IpAddr;
use std::os::fd::AsFd;

use gusli_wire::SharedMemory;
use kantele_rdma::token::{Endpoint, Peer, Token, Window, as_gid, hex_field};
use kantele_rdma::verbs::{DEFAULT_DC_KEY, DcTarget, Device, Listener, QueuePair, Route};
use rustix::event::{PollFd, PollFlags, poll};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, device, ip, path, dialect @ ..] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give DEVICE IP FILE [dc]".into());
    };
    let (device, ip) = (Device::open(device, None)?, ip.parse::<IpAddr>()?);
    let file = std::fs::File::options().read(true).write(true).open(path)?;
    let bytes = file.metadata()?.len();
    let memory = SharedMemory::map(file.as_fd(), bytes.try_into()?)?;
    // SAFETY: the mapping outlives the region, and this program never looks at it.
    let region = unsafe { device.register(memory.span(0, 0), memory.bytes(), true) }?;
    let (mut listener, queue_pair) = (
        Listener::bind(&device, (ip, 0).into())?,
        QueuePair::unpaired(&device, true, Route::default())?,
    );
    let window = Window {
        address: memory.span(0, 0).addr() as u64,
        bytes,
        key: region.remote_key(),
    };
    let dc_target = if dialect == ["dc"] {
        Some(DcTarget::new(&device, as_gid(ip), DEFAULT_DC_KEY, Route::default())?)
    } else {
        None
    };
    let peer = dc_target
        .as_ref()
        .map_or(Peer::Dial(listener.address), |target| target.peer);
    println!("{} {}", Token { peer, window }, queue_pair.endpoint(as_gid(ip)));
    std::thread::spawn(move || {
        loop {
            let _ = poll(&mut [PollFd::new(&listener, PollFlags::IN)], None);
            listener.handle_events();
        }
    });
    for line in std::io::stdin().lines() {
        let (record, sequence) = line
            .as_ref()
            .ok()
            .and_then(|line| line.split_once(' '))
            .ok_or("give RECORD SEQUENCE")?;
        queue_pair.pair(Endpoint::parse(record)?, hex_field(sequence, 6)?, 1, Route::default())?;
        println!("paired");
    }
    Ok(())
}
