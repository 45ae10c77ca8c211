//! A device on a simulated medium, with faults to order.
#![expect(unsafe_code)]

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use kantele_runtime::{Channel, Command, Device, DeviceInfo, Durability, IoError, Operation, OutOfMemory, Region};

use super::medium::{Kind, Medium};
use super::scheduler::{self, Fate, one_in};
use crate::format::{BLOCK_BYTES, SUPERBLOCK_COPIES};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    FailedRead,
    CorruptRead,
    FailedWrite,
    FailedFlush,
    /// A leg of a mirror gets no more writes, and nobody is told.
    LostLeg,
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
    pub blocks_unmapped: u64,
    /// The blocks that take room on the host, as those of a sparse file do.
    pub allocated: BTreeSet<u64>,
    /// How many of them the host has room for.
    pub host_blocks: usize,
    /// Whether a mount can read each leg of a mirror.
    pub shows_legs: bool,
}

impl State {
    fn strikes(&mut self, kind: Fault) -> bool {
        let Some((_, countdown)) = self.fault.as_mut().filter(|(fault, _)| *fault == kind) else {
            return false;
        };
        if *countdown > 0 {
            *countdown -= 1;
            return false;
        }
        self.fault = None;
        self.faults_struck += 1;
        true
    }

    /// Returns how many of the blocks the host had room for, from the first on.
    fn allocate(&mut self, blocks: Range<u64>) -> usize {
        let fits = |number: &u64| {
            if self.allocated.len() < self.host_blocks {
                self.allocated.insert(*number);
            }
            self.allocated.contains(number)
        };
        blocks.take_while(fits).count()
    }

    fn unmap(&mut self, blocks: Range<u64>) {
        for number in blocks {
            self.medium.unmap(number);
            self.blocks_unmapped += u64::from(self.allocated.remove(&number));
        }
    }

    fn read(&mut self, first: u64, leg: usize, target: &mut [u8]) -> bool {
        for (number, block) in (first..).zip(target.chunks_mut(BLOCK_BYTES)) {
            block.copy_from_slice(self.medium.read(number, leg));
            self.blocks_read += 1;
        }
        if self.strikes(Fault::CorruptRead) {
            target[fastrand::usize(..target.len())] ^= 1 << fastrand::u8(..8);
        }
        !self.strikes(Fault::FailedRead)
    }

    fn write(&mut self, first: u64, source: &[u8], whole: bool) -> Result<(), IoError> {
        if self.strikes(Fault::LostLeg) {
            self.medium.drop_leg(fastrand::usize(..2));
        }
        let blocks = source.len() / BLOCK_BYTES;
        let fitting = self.allocate(first..first + blocks as u64);
        for (number, block) in (first..).zip(source.chunks(BLOCK_BYTES)).take(fitting) {
            if whole {
                self.medium.write(number, block)
            } else {
                self.medium.write_partly(number, block)
            }
            self.blocks_written += 1;
        }
        self.writes += 1;
        self.superblock_writes += u64::from(SUPERBLOCK_COPIES.contains(&first));
        if fitting < blocks {
            Err(IoError::NoSpace)
        } else {
            outcome(whole)
        }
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

fn outcome(has_succeeded: bool) -> Result<(), IoError> {
    if has_succeeded { Ok(()) } else { Err(IoError::Failed) }
}

#[derive(Clone)]
pub struct Disk {
    info: Arc<DeviceInfo>,
    state: Arc<Mutex<State>>,
    /// Set in a view of one leg.
    leg: Option<usize>,
}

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
            blocks_unmapped: 0,
            allocated: BTreeSet::new(),
            host_blocks: usize::MAX,
            shows_legs: false,
        };
        Self {
            info: Arc::new(info),
            state: Arc::new(Mutex::new(state)),
            leg: None,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn leg(&self, leg: usize) -> Self {
        let info = DeviceInfo {
            name: format!("{} leg {leg}", self.info.name),
            ..DeviceInfo::clone(&self.info)
        };
        Self {
            info: Arc::new(info),
            state: self.state.clone(),
            leg: Some(leg),
        }
    }

    fn blocks(&self, offset: u64, bytes: u64) -> Option<Range<u64>> {
        let block_bytes = BLOCK_BYTES as u64;
        assert!(offset.is_multiple_of(block_bytes) && bytes.is_multiple_of(block_bytes));
        (offset + bytes <= self.info().bytes()).then_some(offset / block_bytes..(offset + bytes) / block_bytes)
    }

    fn blocks_to_change(&self, offset: u64, bytes: u64) -> Range<u64> {
        assert!(self.leg.is_none(), "a single leg was written to");
        self.blocks(offset, bytes).expect("a write lies outside the device")
    }

    /// Memory is touched as late as it may be, which exposes a buffer that is reused under its I/O.
    fn finish<O: Operation>(&self, operation: Box<O>, submitted: u64, fate: Fate) {
        let (mut state, completed) = (self.state(), matches!(fate, Fate::Completed));
        let result = match operation.command() {
            Command::Read { offset, memory } if completed => {
                let leg = self.leg.unwrap_or_else(|| fastrand::usize(..2));
                // SAFETY: the operation has not completed, so the memory is valid and no other reference is in use.
                let target = unsafe { std::slice::from_raw_parts_mut(memory.start(), memory.bytes()) };
                outcome(
                    self.blocks(offset, target.len() as u64)
                        .is_some_and(|blocks| state.read(blocks.start, leg, target)),
                )
            }
            Command::Write { offset, memory } if completed || one_in(2) => {
                let first = self.blocks_to_change(offset, memory.bytes() as u64).start;
                let whole = if completed {
                    !state.strikes(Fault::FailedWrite)
                } else {
                    one_in(2)
                };
                // SAFETY: as for a read.
                state.write(
                    first,
                    unsafe { std::slice::from_raw_parts(memory.start(), memory.bytes()) },
                    whole,
                )
            }
            Command::Unmap { offset, bytes } if completed || one_in(2) => {
                state.unmap(self.blocks_to_change(offset, bytes));
                Ok(())
            }
            Command::Provision { offset, bytes } if completed => {
                let blocks = self.blocks_to_change(offset, bytes);
                if state.allocate(blocks.clone()) == blocks.count() {
                    Ok(())
                } else {
                    Err(IoError::NoSpace)
                }
            }
            Command::Flush if completed => outcome(state.flush(submitted)),
            _ => Err(IoError::Failed),
        };
        drop(state);
        if completed {
            operation.complete(result);
        }
    }
}

impl Device for Disk {
    type Channel = Self;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn channel(&self) -> Result<Self, IoError> {
        Ok(self.clone())
    }

    fn legs(&self) -> Result<Vec<Self>, IoError> {
        Ok([0, 1]
            .into_iter()
            .filter(|_| self.state().shows_legs)
            .map(|leg| self.leg(leg))
            .collect())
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
