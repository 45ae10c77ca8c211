//! A server on a thread of its own, and the requests that many tests make.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gusli_server::{ExportConfig, Server};
use kantele_gusli::{Buffer, Device, DeviceConfig, Error, Location, Options, Request};
use kantele_runtime::{Executor, Remote, Stop};

pub use crate::disk::{BLOCK, Disk, Route};

pub const DISK_BYTES: usize = 16 << 20;
/// For time-outs that are meant to pass.
pub const SHORT: Duration = Duration::from_millis(30);
/// Only a failing test waits this long.
pub const LONG: Duration = Duration::from_secs(60);

/// How a client reaches its server. TCP and UDP carry stock Gusli.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Extended,
    Stock,
    Tcp,
    Udp,
}

pub const MODES: [Mode; 4] = [Mode::Extended, Mode::Stock, Mode::Tcp, Mode::Udp];

/// The port is fixed, so each server has a loopback address of its own.
fn unused_address() -> IpAddr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [low, high, ..] = std::process::id().to_le_bytes();
    Ipv4Addr::new(127, high | 1, low, NEXT.fetch_add(1, SeqCst)).into()
}

struct ServerThread {
    stop: Stop,
    thread: JoinHandle<()>,
}

/// A server with one export, and what a client needs to open that.
pub struct Served {
    pub disk: Disk,
    pub export: ExportConfig,
    pub config: DeviceConfig,
    pub options: Options,
    running: Option<ServerThread>,
    _folder: tempfile::TempDir,
}

impl Served {
    pub fn new(mode: Mode) -> Self {
        Self::adjusted(mode, |_| ())
    }

    /// Lets a test change the disk or the settings before the server starts.
    pub fn adjusted(mode: Mode, adjust: impl FnOnce(&mut Self)) -> Self {
        // The output of a failing test then says which mode failed.
        println!("{mode:?}");
        let folder = tempfile::tempdir().unwrap();
        let mut export = ExportConfig {
            id: "11".into(),
            socket: folder.path().join("g"),
            ..ExportConfig::default()
        };
        let location = match mode {
            Mode::Extended | Mode::Stock => Location::Socket(export.socket.clone()),
            Mode::Tcp => Location::Tcp(*export.tcp_address.insert(unused_address())),
            Mode::Udp => Location::Udp(*export.udp_address.insert(unused_address())),
        };
        let mut options = Options::default();
        options.fast_paths = mode != Mode::Stock;
        let mut served = Self {
            disk: Disk::new(DISK_BYTES, Route::Direct),
            export,
            config: DeviceConfig::new("11", location),
            options,
            running: None,
            _folder: folder,
        };
        adjust(&mut served);
        served.start();
        served
    }

    pub fn start(&mut self) {
        let export = self.export.clone();
        let disk = self.disk.clone();
        let stop = Stop::default();
        let token = stop.token();
        let (started, has_started) = mpsc::channel();
        let serve = async move || {
            let mut server = Server::new(vec![Remote::current()]).unwrap();
            server.create_export(export, disk).await.unwrap();
            started.send(()).unwrap();
            token.stopped().await;
            server.stop().await;
        };
        let thread = std::thread::spawn(|| Executor::new().unwrap().block_on(serve()));
        self.running = Some(ServerThread { stop, thread });
        has_started.recv().unwrap();
    }

    /// Stops the server, and opens the disk's gates so that the server can drain.
    pub fn stop(&mut self) {
        if let Some(ServerThread { stop, thread }) = self.running.take() {
            drop(stop);
            self.disk.data.open();
            self.disk.flushes.open();
            thread.join().unwrap();
        }
    }

    pub fn open(&self) -> Device {
        Device::open(&self.config, &self.options).unwrap()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Where a block starts on the device.
pub fn offset(block: usize) -> u64 {
    (block * BLOCK) as u64
}

/// Blocks of one allocation, each filled as [`numbered`] says.
pub fn numbered_blocks(device: &Device, count: usize) -> impl Iterator<Item = Buffer> + use<> {
    let blocks = device.allocate(count * BLOCK).unwrap().into_chunks(BLOCK);
    blocks.enumerate().map(|(index, mut buffer)| {
        buffer.copy_from_slice(&numbered(index));
        buffer
    })
}

/// A block that is full of its number plus one, so that no block is zeros.
pub fn numbered(index: usize) -> Vec<u8> {
    (index as u64 + 1).to_le_bytes().repeat(BLOCK / 8)
}

/// The first numbered block, in an allocation of its own.
pub fn one_block(device: &Device) -> Buffer {
    numbered_blocks(device, 1).next().unwrap()
}

/// Writes each of the numbered blocks to its place, under its number as a tag.
pub fn numbered_writes(device: &Device, count: usize) -> impl Iterator<Item = Request> + use<> {
    let write = |(index, buffer)| Request::write(offset(index), buffer).with_tag(index as u64);
    numbered_blocks(device, count).enumerate().map(write)
}

/// Runs a request that must succeed.
#[track_caller]
pub fn succeed(device: &mut Device, request: Request) -> Request {
    device.run(request).into_result().unwrap()
}

/// Reads the device's first block into a new buffer.
pub fn read_first_block(device: &mut Device) -> Result<Request, Error> {
    let request = Request::read(0, one_block(device));
    device.run(request).into_result()
}

/// Writes the device's first block from a new buffer.
pub fn write_first_block(device: &mut Device) -> Result<Request, Error> {
    let request = Request::write(0, one_block(device));
    device.run(request).into_result()
}

/// The buffer of a request that has one segment.
pub fn into_buffer(request: Request) -> Buffer {
    request.into_segments().next().unwrap().buffer
}

/// Keeps a device going until the condition holds, and fails if the device completes anything first.
pub fn nothing_completes_until(device: &mut Device, condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(device.wait(Some(Duration::from_millis(1))).is_none());
        assert!(started.elapsed() < LONG);
    }
}

/// Waits for exactly `count` requests to succeed, and returns them in the order of their tags.
pub fn all_succeed(device: &mut Device, count: usize) -> Vec<Request> {
    let mut requests = Vec::new();
    for _ in 0..count {
        let completion = device.wait(Some(LONG)).unwrap();
        requests.push(completion.into_result().unwrap());
    }
    assert!(device.wait(None).is_none());
    requests.sort_by_key(|request| request.tag);
    requests
}
