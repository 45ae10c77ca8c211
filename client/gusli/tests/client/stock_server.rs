//! What NVIDIA's server takes for granted, and ours does not.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};

use gusli_wire::{
    Completion, DeviceDescription, MESSAGE_BYTES, Message, STOCK_RING_BYTES, SharedMemory, StockRings, Text,
};
use kantele_gusli::{Device, DeviceConfig, Location, Options, Request};

use crate::fixture::one_block;

/// Completes every request, and returns the index of the client's buffer.
fn serve(mut socket: UnixStream) -> u16 {
    let (mut bytes, mut ring, mut index) = ([0; MESSAGE_BYTES], None, None);
    while socket.read_exact(&mut bytes).is_ok() {
        let reply = match Message::decode(&bytes) {
            Message::Hello { cookie, .. } => {
                assert!(!cookie.as_bytes().is_empty());
                let name = Text::clipped("stock");
                Message::HelloReply(DeviceDescription {
                    name,
                    block_bytes: 512,
                    blocks: 8,
                    in_flight_max: 1,
                    is_extended: false,
                })
            }
            Message::Register(memory) => {
                let file = File::options()
                    .read(true)
                    .write(true)
                    .open(format!("/dev/shm{}", memory.name.lossy()));
                ring.get_or_insert(SharedMemory::map(file.unwrap().as_fd(), STOCK_RING_BYTES).unwrap());
                index = Some(memory.index);
                Message::RegisterReply(memory.accepted())
            }
            Message::Submitted => {
                let rings = StockRings::new(ring.as_ref().unwrap());
                let submission = rings.try_lock_submissions().unwrap().unwrap().pop().unwrap();
                assert_ne!(submission.token, 0);
                let completion = Completion {
                    token: submission.token,
                    result: Ok(submission.range.bytes),
                };
                rings.try_lock_completions().unwrap().unwrap().push(&completion);
                Message::Completed
            }
            _ => break,
        };
        socket.write_all(&reply.encode()).unwrap();
    }
    index.unwrap()
}

#[test]
fn cookies_and_tokens_are_not_empty_and_buffers_differ_in_index_over_all_devices() {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join("stock")).unwrap();
    let config = DeviceConfig::new("11", Location::Socket(folder.path().join("stock")));
    std::thread::scope(|scope| {
        let sessions = [(); 2].map(|()| scope.spawn(|| serve(listener.accept().unwrap().0)));
        let mut devices = [(); 2].map(|()| Device::open(&config, &Options::default()).unwrap());
        let requests = devices
            .each_mut()
            .map(|device| device.run(Request::read(0, one_block(device))));
        assert!(requests.iter().all(|done| done.result.is_ok()));
        drop(devices);
        let [first, second] = sessions.map(|session| session.join().unwrap());
        assert_ne!(first, second);
    });
}
