//! A server on a thread of its own, over a disk that a test can hold up.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gusli_server::{ExportConfig, Server};
use kantele_gusli::{Buffer, Device, DeviceConfig, Location, Options, Request};
use kantele_runtime::{
    Channel, Command, DeviceInfo, Durability, Executor, IoError, Operation, OutOfMemory, RamDisk, Region, Remote, Stop,
    sleep, spawn,
};

pub const BLOCK: usize = 512;
pub const DISK_BYTES: usize = 16 << 20;
pub const SHORT: Duration = Duration::from_millis(30);
/// Only a failing test waits this long.
pub const LONG: Duration = Duration::from_secs(60);

/// Operations of one kind wait here while it is closed.
#[derive(Default)]
pub struct Gate {
    is_closed: AtomicBool,
    arrived: AtomicUsize,
    fails: AtomicBool,
}

impl Gate {
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    pub fn open(&self) {
        self.is_closed.store(false, SeqCst);
    }

    pub fn fail(&self) {
        self.fails.store(true, SeqCst);
    }

    pub fn arrived(&self) -> usize {
        self.arrived.load(SeqCst)
    }
}

#[derive(Clone)]
pub struct Disk {
    pub ram: RamDisk,
    pub data: Arc<Gate>,
    pub flushes: Arc<Gate>,
    info: DeviceInfo,
}

impl Disk {
    pub fn new(bytes: usize, is_direct: bool) -> Self {
        let ram = RamDisk::new("disk", BLOCK.try_into().unwrap(), vec![0; bytes]);
        let info = kantele_runtime::Device::info(&ram).clone();
        let info = DeviceInfo {
            durability: Durability::Flushed,
            takes_any_memory: is_direct,
            ..info
        };
        Self {
            ram,
            data: Arc::default(),
            flushes: Arc::default(),
            info,
        }
    }

    pub fn block(&self, index: usize) -> Vec<u8> {
        self.ram.with_contents(|bytes| bytes[index * BLOCK..][..BLOCK].to_vec())
    }
}

impl kantele_runtime::Device for Disk {
    type Channel = Self;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn channel(&self) -> Result<Self, IoError> {
        Ok(self.clone())
    }

    fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
        Region::heap(bytes)
    }
}

impl Channel for Disk {
    fn submit<O: Operation>(&self, operation: Box<O>) {
        let gate = if matches!(operation.command(), Command::Flush) {
            &self.flushes
        } else {
            &self.data
        };
        let (gate, ram) = (gate.clone(), self.ram.clone());
        gate.arrived.fetch_add(1, SeqCst);
        let run = async move {
            while gate.is_closed.load(SeqCst) {
                sleep(Duration::from_millis(1)).await;
            }
            if gate.fails.load(SeqCst) {
                operation.complete(Err(IoError::Failed))
            } else {
                ram.submit(operation)
            }
        };
        spawn(run).detach();
    }
}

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

pub struct Served {
    pub disk: Disk,
    pub export: ExportConfig,
    pub config: DeviceConfig,
    pub options: Options,
    running: Option<(Stop, JoinHandle<()>)>,
    _folder: tempfile::TempDir,
}

impl Served {
    pub fn new(mode: Mode) -> Self {
        Self::adjusted(mode, |_| ())
    }

    pub fn adjusted(mode: Mode, adjust: impl FnOnce(&mut Self)) -> Self {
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
        let (disk, config, mut options) = (
            Disk::new(DISK_BYTES, true),
            DeviceConfig::new("11", location),
            Options::default(),
        );
        options.fast_paths = mode != Mode::Stock;
        let mut this = Self {
            disk,
            export,
            config,
            options,
            running: None,
            _folder: folder,
        };
        adjust(&mut this);
        this.start();
        this
    }

    pub fn start(&mut self) {
        let (export, disk, stop) = (self.export.clone(), self.disk.clone(), Stop::default());
        let (token, (started, has_started)) = (stop.token(), mpsc::channel());
        let serve = async move || {
            let mut server = Server::new(vec![Remote::current()]).unwrap();
            server.create_export(export, disk).await.unwrap();
            started.send(()).unwrap();
            token.stopped().await;
            server.stop().await;
        };
        self.running = Some((stop, std::thread::spawn(|| Executor::new().unwrap().block_on(serve()))));
        has_started.recv().unwrap();
    }

    pub fn stop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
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

pub fn offset(block: usize) -> u64 {
    (block * BLOCK) as u64
}

/// Blocks of one allocation, each filled with its number plus one.
pub fn numbered_blocks(device: &Device, count: usize) -> impl Iterator<Item = Buffer> + use<> {
    device
        .allocate(count * BLOCK)
        .unwrap()
        .into_chunks(BLOCK)
        .enumerate()
        .map(|(index, mut buffer)| {
            buffer.copy_from_slice(&numbered(index));
            buffer
        })
}

pub fn numbered(index: usize) -> Vec<u8> {
    (index as u64 + 1).to_le_bytes().repeat(BLOCK / 8)
}

pub fn one_block(device: &Device) -> Buffer {
    numbered_blocks(device, 1).next().unwrap()
}

/// Writes each of the numbered blocks to its place, under its number as a tag.
pub fn numbered_writes(device: &Device, count: usize) -> impl Iterator<Item = Request> + use<> {
    let write = |(index, buffer)| Request::write(offset(index), buffer).with_tag(index as u64);
    numbered_blocks(device, count).enumerate().map(write)
}

/// Keeps a device going, and fails if it completes anything first.
pub fn nothing_completes_until(device: &mut Device, condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(device.wait(Some(Duration::from_millis(1))).is_none() && started.elapsed() < LONG);
    }
}

/// Returns the requests in the order of their tags.
pub fn all_succeed(device: &mut Device, count: usize) -> Vec<Request> {
    let mut done: Vec<_> = (0..count)
        .map(|_| device.wait(Some(LONG)).unwrap().into_result().unwrap())
        .collect();
    assert!(device.wait(None).is_none());
    done.sort_by_key(|request| request.tag);
    done
}
