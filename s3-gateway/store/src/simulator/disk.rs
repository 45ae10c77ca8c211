//! A device on a simulated medium, with faults to order.
//!
//! Invariants:
//! - An operation's memory is touched as late as it may be, which exposes a buffer that is reused under its I/O.
//! - The store changes only whole blocks inside the device, and never a single leg of a mirror. Both are asserted.
#![expect(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use kantele_runtime::{
    Channel, Command, Device, DeviceInfo, Durability, IoError, Memory, Operation, OutOfMemory, Region,
};

use super::groups::GroupWatch;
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

/// A fault that strikes once.
struct ArmedFault {
    fault: Fault,
    /// How many operations of the fault's kind pass first.
    countdown: u32,
}

/// How much of a write reaches the medium.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Landing {
    Whole,
    Torn,
}

pub struct DiskState {
    pub medium: Medium,
    armed: Option<ArmedFault>,
    pub faults_struck: u64,
    pub writes: u64,
    pub superblock_writes: u64,
    pub flushes: u64,
    pub blocks_written: u64,
    pub blocks_read: u64,
    pub blocks_unmapped: u64,
    /// The blocks that take room on the host, as those of a sparse file do.
    pub allocated: BTreeSet<u64>,
    /// How many allocated blocks the host has room for.
    pub host_blocks: usize,
    /// Whether a mount can read each leg of a mirror.
    pub shows_legs: bool,
    /// Set on a disk whose log is watched for full groups.
    pub groups: Option<GroupWatch>,
    /// While this is set, writes are parked in `HUNG_WRITES`.
    hangs_writes: bool,
}

impl DiskState {
    /// Makes `fault` strike once, when `countdown` operations of its kind have passed.
    pub fn arm(&mut self, fault: Fault, countdown: u32) {
        self.armed = Some(ArmedFault { fault, countdown });
    }

    pub fn disarm(&mut self) {
        self.armed = None;
        self.faults_struck = 0;
    }

    /// Counts one operation that `fault` could strike, and returns whether it does.
    fn strikes(&mut self, fault: Fault) -> bool {
        let Some(armed) = &mut self.armed else {
            return false;
        };
        if armed.fault != fault {
            return false;
        }
        if armed.countdown > 0 {
            armed.countdown -= 1;
            return false;
        }
        self.armed = None;
        self.faults_struck += 1;
        true
    }

    /// Takes room on the host, and returns how many of the blocks got some, from the first on.
    fn allocate(&mut self, blocks: Range<u64>) -> usize {
        let mut fitting = 0;
        for number in blocks {
            if self.allocated.len() < self.host_blocks {
                self.allocated.insert(number);
            }
            if !self.allocated.contains(&number) {
                break;
            }
            fitting += 1;
        }
        fitting
    }

    fn provision(&mut self, blocks: Range<u64>) -> Result<(), IoError> {
        let wanted = blocks.clone().count();
        if self.allocate(blocks) < wanted {
            return Err(IoError::NoSpace);
        }
        Ok(())
    }

    fn unmap(&mut self, blocks: Range<u64>) {
        for number in blocks {
            self.medium.unmap(number);
            if self.allocated.remove(&number) {
                self.blocks_unmapped += 1;
            }
        }
    }

    fn read(&mut self, blocks: Range<u64>, leg: usize, target: &mut [u8]) -> Result<(), IoError> {
        for (number, block) in blocks.zip(target.chunks_mut(BLOCK_BYTES)) {
            block.copy_from_slice(self.medium.read(number, leg));
            self.blocks_read += 1;
        }
        if self.strikes(Fault::CorruptRead) {
            let byte = fastrand::usize(..target.len());
            target[byte] ^= 1 << fastrand::u8(..8);
        }
        if self.strikes(Fault::FailedRead) {
            return Err(IoError::Failed);
        }
        Ok(())
    }

    fn write(&mut self, blocks: Range<u64>, source: &[u8], landing: Landing) -> Result<(), IoError> {
        if self.strikes(Fault::LostLeg) {
            self.medium.drop_leg(fastrand::usize(..2));
        }
        self.writes += 1;
        if SUPERBLOCK_COPIES.contains(&blocks.start) {
            self.superblock_writes += 1;
        }
        if let Some(groups) = &mut self.groups {
            groups.note_write(source);
        }

        let fitting = self.allocate(blocks.clone());
        for (number, block) in blocks.zip(source.chunks(BLOCK_BYTES)).take(fitting) {
            match landing {
                Landing::Whole => self.medium.write(number, block),
                Landing::Torn => self.medium.write_partly(number, block),
            }
            self.blocks_written += 1;
        }
        if fitting * BLOCK_BYTES < source.len() {
            Err(IoError::NoSpace)
        } else if landing == Landing::Torn {
            Err(IoError::Failed)
        } else {
            Ok(())
        }
    }

    fn flush(&mut self, submitted: u64) -> Result<(), IoError> {
        self.flushes += 1;
        if self.strikes(Fault::FailedFlush) {
            self.medium.fail_flush();
            return Err(IoError::Failed);
        }
        self.medium.flush(submitted);
        Ok(())
    }
}

thread_local! {
    /// Each of these submits a write that a disk has held back.
    static HUNG_WRITES: RefCell<Vec<Box<dyn FnOnce()>>> = RefCell::default();
}

#[derive(Clone)]
pub struct Disk {
    info: Arc<DeviceInfo>,
    state: Arc<Mutex<DiskState>>,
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
        let state = DiskState {
            medium: Medium::new(kind, block_bytes as usize),
            armed: None,
            faults_struck: 0,
            writes: 0,
            superblock_writes: 0,
            flushes: 0,
            blocks_written: 0,
            blocks_read: 0,
            blocks_unmapped: 0,
            allocated: BTreeSet::new(),
            host_blocks: usize::MAX,
            shows_legs: false,
            groups: None,
            hangs_writes: false,
        };
        Self {
            info: Arc::new(info),
            state: Arc::new(Mutex::new(state)),
            leg: None,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, DiskState> {
        self.state.lock().unwrap()
    }

    /// A view that reads one leg of this mirror.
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

    /// Holds back every write and unmap from now on, until [`Disk::resume_writes`].
    pub fn hang_writes(&self) {
        self.state().hangs_writes = true;
    }

    pub fn resume_writes(&self) {
        self.state().hangs_writes = false;
        for submit in HUNG_WRITES.take() {
            submit();
        }
    }

    /// The blocks of a span of bytes, unless it ends outside the device.
    fn blocks(&self, offset: u64, bytes: u64) -> Option<Range<u64>> {
        let block_bytes = BLOCK_BYTES as u64;
        assert!(offset.is_multiple_of(block_bytes));
        assert!(bytes.is_multiple_of(block_bytes));
        let end = offset + bytes;
        if end > self.info.bytes() {
            return None;
        }
        Some(offset / block_bytes..end / block_bytes)
    }

    fn blocks_to_change(&self, offset: u64, bytes: u64) -> Range<u64> {
        assert!(self.leg.is_none(), "a single leg was written to");
        self.blocks(offset, bytes).expect("a write lies outside the device")
    }

    /// Carries out a command whose operation has not completed. An abandoned one may take effect or not.
    fn carry_out(&self, command: Command, submitted: u64, fate: Fate) -> Result<(), IoError> {
        let is_completed = fate == Fate::Completed;
        match command {
            Command::Read { offset, memory } if is_completed => self.read(offset, memory),
            Command::Write { offset, memory } if is_completed || one_in(2) => self.write(offset, memory, fate),
            Command::Unmap { offset, bytes } if is_completed || one_in(2) => {
                self.state().unmap(self.blocks_to_change(offset, bytes));
                Ok(())
            }
            Command::Provision { offset, bytes } if is_completed => {
                self.state().provision(self.blocks_to_change(offset, bytes))
            }
            Command::Flush if is_completed => self.state().flush(submitted),
            _ => Err(IoError::Failed),
        }
    }

    fn read(&self, offset: u64, memory: Memory) -> Result<(), IoError> {
        let leg = self.leg.unwrap_or_else(|| fastrand::usize(..2));
        let blocks = self.blocks(offset, memory.bytes() as u64).ok_or(IoError::Failed)?;
        // SAFETY: the operation has not completed, so the memory is valid and no other reference is in use.
        let target = unsafe { std::slice::from_raw_parts_mut(memory.start(), memory.bytes()) };
        self.state().read(blocks, leg, target)
    }

    fn write(&self, offset: u64, memory: Memory, fate: Fate) -> Result<(), IoError> {
        let blocks = self.blocks_to_change(offset, memory.bytes() as u64);
        let mut state = self.state();
        let is_torn = match fate {
            Fate::Completed => state.strikes(Fault::FailedWrite),
            Fate::Abandoned => one_in(2),
        };
        let landing = if is_torn { Landing::Torn } else { Landing::Whole };
        // SAFETY: the operation has not completed, so the memory is valid and no other reference is in use.
        let source = unsafe { std::slice::from_raw_parts(memory.start(), memory.bytes()) };
        state.write(blocks, source, landing)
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
        if self.state().shows_legs {
            Ok(vec![self.leg(0), self.leg(1)])
        } else {
            Ok(Vec::new())
        }
    }

    fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
        Region::heap(bytes)
    }
}

impl Channel for Disk {
    fn submit<O: Operation>(&self, operation: Box<O>) {
        let disk = self.clone();
        let is_write = matches!(operation.command(), Command::Write { .. } | Command::Unmap { .. });
        if is_write && self.state().hangs_writes {
            HUNG_WRITES.with_borrow_mut(|hung| hung.push(Box::new(move || disk.submit(operation))));
            return;
        }
        let submitted = scheduler::tick();
        scheduler::submit(move |fate| {
            let result = disk.carry_out(operation.command(), submitted, fate);
            if fate == Fate::Completed {
                operation.complete(result);
            }
        });
    }
}

/// The sum of one counter over all these disks.
pub fn total(disks: &[Disk], counter: fn(&DiskState) -> u64) -> u64 {
    disks.iter().map(|disk| counter(&disk.state())).sum()
}
