//! A device on a simulated medium, with faults to order.
#![expect(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard};

use kantele_runtime::{
    Channel, Command, Device, DeviceInfo, Durability, IoError, Memory, Operation, OutOfMemory, Region,
};

use super::medium::{Kind, Medium};
use super::scheduler::{self, Fate, one_in};
use crate::format::{BLOCK_BYTES, SUPERBLOCK_COPIES};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    FailedRead,
    CorruptRead,
    FailedWrite,
    FailedFlush,
}

pub struct State {
    pub medium: Medium,
    /// It strikes once, when this many operations of its kind have passed.
    pub fault: Option<(Fault, u32)>,
    pub faults_struck: u64,
    pub writes: u64,
    pub superblock_writes: u64,
    pub blocks_written: u64,
    pub blocks_read: u64,
}

impl State {
    fn strikes(&mut self, kind: Fault) -> bool {
        let Some((_, countdown)) = self.fault.as_mut().filter(|(fault, _)| *fault == kind) else { return false };
        if *countdown > 0 {
            *countdown -= 1;
            return false;
        }
        self.fault = None;
        self.faults_struck += 1;
        true
    }

    fn read(&mut self, first: u64, target: &mut [u8]) -> bool {
        let leg = fastrand::usize(..2);
        for (number, block) in (first..).zip(target.chunks_mut(BLOCK_BYTES)) {
            block.copy_from_slice(self.medium.read(number, leg));
            self.blocks_read += 1;
        }
        if self.strikes(Fault::CorruptRead) {
            target[fastrand::usize(..target.len())] ^= 1 << fastrand::u8(..8);
        }
        !self.strikes(Fault::FailedRead)
    }

    fn write(&mut self, first: u64, source: &[u8], whole: bool) -> bool {
        for (number, block) in (first..).zip(source.chunks(BLOCK_BYTES)) {
            if whole {
                self.medium.write(number, block)
            } else {
                self.medium.write_partly(number, block)
            }
            self.blocks_written += 1;
        }
        self.writes += 1;
        self.superblock_writes += u64::from(SUPERBLOCK_COPIES.contains(&first));
        whole
    }

    fn flush(&mut self, submitted: u64) -> bool {
        let fails = self.strikes(Fault::FailedFlush);
        if fails {
            self.medium.fail_flush()
        } else {
            self.medium.flush(submitted)
        }
        !fails
    }
}

#[derive(Clone)]
pub struct Disk(Arc<(DeviceInfo, Mutex<State>)>);

impl Disk {
    pub fn new(name: &str, kind: Kind, block_bytes: u32, bytes: u64) -> Self {
        let info = DeviceInfo {
            name: name.into(),
            block_bytes,
            blocks: bytes / u64::from(block_bytes),
            memory_alignment: 1,
            takes_any_memory: true,
            durability: Durability::Flushed,
        };
        let state = State {
            medium: Medium::new(kind, block_bytes as usize),
            fault: None,
            faults_struck: 0,
            writes: 0,
            superblock_writes: 0,
            blocks_written: 0,
            blocks_read: 0,
        };
        Self(Arc::new((info, Mutex::new(state))))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.1.lock().unwrap()
    }

    fn first_block(&self, offset: u64, memory: Memory) -> Option<u64> {
        assert!(offset.is_multiple_of(BLOCK_BYTES as u64) && memory.bytes().is_multiple_of(BLOCK_BYTES));
        (offset + memory.bytes() as u64 <= self.info().bytes()).then_some(offset / BLOCK_BYTES as u64)
    }

    /// Memory is touched as late as it may be, which exposes a buffer that is reused under its I/O.
    fn finish<O: Operation>(&self, operation: Box<O>, submitted: u64, fate: Fate) {
        let (mut state, completed) = (self.state(), matches!(fate, Fate::Completed));
        let succeeded = match operation.command() {
            Command::Read { offset, memory } if completed => self.first_block(offset, memory).is_some_and(|first| {
                // SAFETY: the operation has not completed, so the memory is valid and no other reference is in use.
                state.read(first, unsafe { std::slice::from_raw_parts_mut(memory.start(), memory.bytes()) })
            }),
            Command::Write { offset, memory } if completed || one_in(2) => {
                let first = self.first_block(offset, memory).expect("a write lies outside the device");
                let whole = if completed { !state.strikes(Fault::FailedWrite) } else { one_in(2) };
                // SAFETY: as for a read.
                state.write(first, unsafe { std::slice::from_raw_parts(memory.start(), memory.bytes()) }, whole)
            }
            Command::Flush if completed => state.flush(submitted),
            _ => false,
        };
        drop(state);
        if completed {
            operation.complete(if succeeded { Ok(()) } else { Err(IoError::Failed) });
        }
    }
}

impl Device for Disk {
    type Channel = Self;

    fn info(&self) -> &DeviceInfo {
        &self.0.0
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
        let (disk, submitted) = (self.clone(), scheduler::tick());
        scheduler::submit(move |fate| disk.finish(operation, submitted, fate));
    }
}

pub fn total(disks: &[Disk], counter: fn(&State) -> u64) -> u64 {
    disks.iter().map(|disk| counter(&disk.state())).sum()
}
