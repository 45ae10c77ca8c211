//! A device and clients without sockets, threads or clocks.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::rc::Rc;
use std::time::Instant;

use gusli_wire::{ClientEnd, Failure, Opcode, Range, ScatterHeader, Submission};
use kantele_runtime::{
    Channel, Command, Device, DeviceInfo, Durability, IoError, Operation, OutOfMemory, Region, to_usize,
};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::counts::{ExportCounts, SessionCounts};
use crate::data_path::poll::DataPath;
use crate::data_path::rings::{Dialect, SessionRings};
use crate::export::{Export, ExportConfig};
use crate::peer::{Peer, ProcessId};
use crate::shm::{ClientBuffer, ClientMemory, Mapper, MemorySource};

pub const BLOCK: u64 = 4096;
pub const MIB: u64 = 1 << 20;
/// Each client has one sparse buffer of this size, at address zero.
const BUFFER_BYTES: u64 = 10 * MIB;
/// Data goes to the start of the buffer, and a scatter list lies behind it.
const LIST_ADDRESS: u64 = 8 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Direct,
    Bounced,
}

/// A device that moves no data.
#[derive(Clone)]
pub struct HandDevice(DeviceInfo);

impl Device for HandDevice {
    type Channel = HandChannel;

    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn channel(&self) -> Result<HandChannel, IoError> {
        Ok(HandChannel::default())
    }

    fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
        Region::heap(bytes)
    }
}

/// Keeps its operations until the test finishes them.
#[derive(Clone, Default)]
pub struct HandChannel(Rc<RefCell<VecDeque<Box<dyn Operation>>>>);

impl Channel for HandChannel {
    fn submit<O: Operation>(&self, operation: Box<O>) {
        self.0.borrow_mut().push_back(operation);
    }
}

impl HandChannel {
    pub fn held(&self) -> usize {
        self.0.borrow().len()
    }

    /// The sizes of the reads and writes that the device has.
    pub fn held_sizes(&self) -> Vec<u64> {
        let size = |command| match command {
            Command::Read { memory, .. } | Command::Write { memory, .. } => Some(memory.bytes() as u64),
            _ => None,
        };
        let held = self.0.borrow();
        held.iter().filter_map(|operation| size(operation.command())).collect()
    }

    pub fn finish_all(&self) {
        for operation in self.0.borrow_mut().drain(..) {
            operation.complete(Ok(()));
        }
    }

    /// Completes so many of the oldest operations.
    pub fn finish(&self, count: usize) {
        for operation in self.0.borrow_mut().drain(..count) {
            operation.complete(Ok(()));
        }
    }

    pub fn pass_deadline(&self) {
        for operation in self.0.borrow().iter() {
            operation.give_up();
        }
    }
}

/// An export, from which a test opens sessions on its own thread.
pub struct Rig {
    export: Export<HandDevice>,
    mapper: Mapper,
}

impl Rig {
    pub fn new(route: Route) -> Self {
        let info = DeviceInfo {
            name: "hand".into(),
            block_bytes: BLOCK.try_into().unwrap(),
            blocks: 1 << 20,
            memory_alignment: 1,
            takes_any_memory: route == Route::Direct,
            durability: Durability::Flushed,
        };
        let export = Export {
            config: ExportConfig::default(),
            device: HandDevice(info),
            counts: ExportCounts::default(),
        };
        Self {
            export,
            mapper: Mapper::new().unwrap(),
        }
    }

    fn map(&self, pid: ProcessId, bytes: u64) -> ClientMemory {
        let file = File::from(memfd_create("client", MemfdFlags::ALLOW_SEALING).unwrap());
        file.set_len(bytes).unwrap();
        let peer = Peer { pid, uid: 0 };
        let source = MemorySource::Passed(file.into());
        let device = Some(self.export.device.clone());
        Rc::new(self.mapper.map(peer, source, bytes, device).unwrap())
    }

    /// A new session of this process.
    pub fn session(&self, pid: i32) -> TestSession {
        let pid = ProcessId(pid);
        let device = HandChannel::default();
        let ring = self.map(pid, Dialect::Extended.ring_bytes());
        let buffer = self.map(pid, BUFFER_BYTES);
        let client = ClientEnd::new(ring.shm());
        let mut path = DataPath::new(&self.export, device.clone(), pid, SessionCounts::default());
        path.rings = Some(SessionRings::new(ring.clone(), Dialect::Extended).unwrap());
        path.buffers.insert(ClientBuffer {
            index: 1,
            address: 0,
            bytes: BUFFER_BYTES,
            memory: Some(buffer.clone()),
        });
        TestSession {
            path,
            device,
            client,
            ring,
            buffer,
            list_bytes: 0,
            doorbells: 0,
        }
    }
}

/// Both ends of a session, and its channel to the device.
pub struct TestSession {
    pub path: DataPath<HandDevice>,
    pub device: HandChannel,
    client: ClientEnd,
    ring: ClientMemory,
    buffer: ClientMemory,
    list_bytes: u64,
    /// The doorbells that either side has needed. Each would be a system call.
    pub doorbells: usize,
}

fn range_of(bytes: u64) -> Range {
    Range {
        address: 0,
        bytes,
        device_offset: 0,
    }
}

impl TestSession {
    fn push(&mut self, opcode: Opcode, range: Range, is_scatter: bool) {
        let submission = Submission {
            range,
            opcode,
            is_scatter,
            token: 1,
        };
        self.client.push(self.ring.shm(), &submission);
        self.doorbells += usize::from(self.client.publish(self.ring.shm()));
    }

    pub fn submit(&mut self, opcode: Opcode, bytes: u64) {
        self.push(opcode, range_of(bytes), false);
    }

    /// Submits a read of a scatter list, with `ranges` of `range_bytes` each.
    pub fn submit_list(&mut self, ranges: u32, range_bytes: u64) {
        let mut list = ScatterHeader { ranges }.encode().to_vec();
        list.extend(range_of(range_bytes).encode().repeat(ranges as usize));
        self.buffer.shm().write(to_usize(LIST_ADDRESS), &list);
        self.list_bytes = list.len() as u64;
        self.submit_list_again();
    }

    /// Submits the last scatter list once more.
    pub fn submit_list_again(&mut self) {
        let place = Range {
            address: LIST_ADDRESS,
            bytes: self.list_bytes,
            device_offset: 0,
        };
        self.push(Opcode::Read, place, true);
    }

    /// Gives the session one turn, at the time `now`.
    pub fn poll_at(&mut self, now: Instant) {
        let doorbells = std::cell::Cell::new(0);
        self.path.poll(now, || doorbells.update(|count| count + 1));
        self.doorbells += doorbells.get();
    }

    pub fn poll(&mut self) {
        self.poll_at(Instant::now());
    }

    /// Takes the completions that have been posted, and gives `take` the result of each.
    pub fn for_each_result(&mut self, mut take: impl FnMut(Result<u64, Failure>)) {
        let popped = self.client.pop_all(self.ring.shm(), |done| take(done.result));
        popped.unwrap();
    }

    pub fn results(&mut self) -> Vec<Result<u64, Failure>> {
        let mut results = Vec::new();
        self.for_each_result(|result| results.push(result));
        results
    }
}
