//! What NVIDIA's server takes for granted, and ours does not.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};

use gusli_wire::{
    Completion, DeviceDescription, MESSAGE_BYTES, Message, STOCK_RING_BYTES, SharedMemory, StockRings, Text,
};
use kantele_gusli::{Device, DeviceConfig, Location, Options};

use crate::fixture::read_first_block;

fn description() -> DeviceDescription {
    DeviceDescription {
        name: Text::clipped("stock"),
        block_bytes: 512,
        blocks: 8,
        in_flight_max: 1,
        is_extended: false,
    }
}

fn map_rings(name: Text<24>) -> SharedMemory {
    let path = format!("/dev/shm{}", name.lossy());
    let file = File::options().read(true).write(true).open(path).unwrap();
    SharedMemory::map(file.as_fd(), STOCK_RING_BYTES).unwrap()
}

fn complete_one_request(rings: StockRings<'_>) {
    let submission = rings.try_lock_submissions().unwrap().unwrap().pop().unwrap();
    assert_ne!(submission.token, 0);
    let completion = Completion {
        token: submission.token,
        result: Ok(submission.range.bytes),
    };
    rings.try_lock_completions().unwrap().unwrap().push(&completion);
}

/// Serves a session until the client begins to close it, and returns the index of the client's buffer.
fn serve(mut socket: UnixStream) -> u16 {
    let mut bytes = [0; MESSAGE_BYTES];
    let mut ring_memory = None;
    let mut buffer_index = None;
    while socket.read_exact(&mut bytes).is_ok() {
        let reply = match Message::decode(&bytes) {
            Message::Hello { cookie, .. } => {
                assert!(!cookie.as_bytes().is_empty());
                Message::HelloReply(description())
            }
            Message::Register(registration) => {
                if registration.is_data {
                    buffer_index = Some(registration.index);
                } else {
                    ring_memory = Some(map_rings(registration.name));
                }
                Message::RegisterReply(registration.accepted())
            }
            Message::Submitted => {
                complete_one_request(StockRings::new(ring_memory.as_ref().unwrap()));
                Message::Completed
            }
            _ => break,
        };
        socket.write_all(&reply.encode()).unwrap();
    }
    buffer_index.unwrap()
}

#[test]
fn cookies_and_tokens_are_not_empty_and_buffers_differ_in_index_over_all_devices() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("stock");
    let listener = UnixListener::bind(&path).unwrap();
    let config = DeviceConfig::new("11", Location::Socket(path));
    std::thread::scope(|scope| {
        let serve_next = || serve(listener.accept().unwrap().0);
        let sessions = [scope.spawn(serve_next), scope.spawn(serve_next)];
        let open = || Device::open(&config, &Options::default()).unwrap();
        let mut devices = [open(), open()];
        // The requests are kept, so that both buffers exist at once.
        let _requests = devices.each_mut().map(|device| read_first_block(device).unwrap());
        drop(devices);
        let [first, second] = sessions.map(|session| session.join().unwrap());
        assert_ne!(first, second);
    });
}
