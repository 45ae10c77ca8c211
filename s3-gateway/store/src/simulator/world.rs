//! One seed: a few devices, and a series of processes that each open the store, work, and come to some end.

use std::cell::RefCell;
use std::rc::Rc;

use futures_util::future::{join, join_all};
use kantele_runtime::{Device, yield_now};

use super::client::Client;
use super::data;
use super::disk::{Disk, Fault, State, total};
use super::medium::Kind;
use super::oracle::{self, Oracle};
use super::scheduler::{self, block_on, one_in, spawn};
use crate::format::{BLOCK_BYTES, BatchHeader, Found, RESERVED_BLOCKS, SUPERBLOCK_COPIES, Superblock};
use crate::{Error, Mode, OpenError, Options, Store};

const PROCESSES: u32 = 60;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub power_cuts: u64,
    pub cuts_in_recovery: u64,
    pub kills: u64,
    pub clean_closes: u64,
    pub halts: u64,
    pub devices_added: u64,
    pub superblocks_rotted: u64,
    pub blocks_unmapped: u64,
    pub full_hosts: u64,
    pub stale_legs_refused: u64,
    pub stale_legs_levelled: u64,
    pub steps: u64,
}

pub struct World<'a> {
    tally: &'a mut Tally,
    disks: Vec<Disk>,
    /// The first so many disks are known to be in the store.
    members: usize,
    /// Whether the next one may be, too.
    joining: bool,
    log_blocks: u32,
    object_bytes_max: usize,
    /// Whether most recoveries end within their first writes, which finds what takes several crashes in a row.
    stormy: bool,
    oracles: Vec<Rc<RefCell<Oracle>>>,
    /// Whether the last process closed a healthy store.
    closed: bool,
    /// As the last process counted it, if that one came to rest.
    free_bytes: Option<u64>,
    /// A disk and its leg that has come back after missing writes, until a mount has dealt with it.
    stale_leg: Option<(Disk, usize)>,
}

impl<'a> World<'a> {
    pub fn run(seed: u64, tally: &'a mut Tally) {
        scheduler::reset(seed);
        let log_blocks = fastrand::u32(16..48);
        // Few worlds have room for blobs with checksum tables, since those take long to check.
        let (data_blocks, object_bytes_max) = if one_in(24) {
            (400..900, 1_500_000)
        } else {
            (50..160, 150_000)
        };
        let disks = (0..fastrand::usize(1..=4)).map(|index| {
            let blocks = RESERVED_BLOCKS + u64::from(log_blocks) + fastrand::u64(data_blocks.clone());
            let kind = if one_in(2) { Kind::Mirror } else { Kind::Garbling };
            let sector_bytes = if one_in(2) { 512 } else { 4096 };
            let disk = Disk::new(&format!("disk{index}"), kind, sector_bytes, blocks * BLOCK_BYTES as u64);
            disk.state().shows_legs = kind == Kind::Mirror && one_in(3);
            disk
        });
        let mut world = Self {
            tally,
            disks: disks.collect(),
            members: 0,
            joining: true,
            log_blocks,
            object_bytes_max,
            stormy: one_in(4),
            oracles: (0..fastrand::usize(1..=4)).map(|_| Rc::default()).collect(),
            closed: false,
            free_bytes: None,
            stale_leg: None,
        };
        for _ in 0..PROCESSES {
            if let Some(store) = world.recover() {
                world.check_everything(&store, &world.oracles.clone());
                world.work(store);
            }
        }
        world.tally.blocks_unmapped += total(&world.disks, |state| state.blocks_unmapped);
    }

    /// Returns the result, unless the process comes to its end first.
    fn run_until_end<T: 'static>(&mut self, writes_max: u64, task: impl Future<Output = T> + 'static) -> Option<T> {
        let result = spawn(task);
        let (counter, count): (fn(&State) -> u64, _) = match fastrand::u8(..3) {
            0 => (|state| state.superblock_writes, fastrand::u64(1..9)),
            _ => (|state| state.writes, fastrand::u64(1..writes_max)),
        };
        let (last, mut steps_after) = (
            total(&self.disks, counter) + count,
            fastrand::u32(..if one_in(2) { 2 } else { 40 }),
        );
        while result.borrow().is_none() {
            if total(&self.disks, counter) >= last {
                steps_after = steps_after.checked_sub(1)?;
            }
            assert!(scheduler::step(), "deadlock");
            self.tally.steps += 1;
        }
        result.take()
    }

    /// Returns whether the power went too.
    fn end_process(&mut self) -> bool {
        scheduler::kill_process();
        if one_in(3) {
            self.tally.kills += 1;
            return false;
        }
        self.tally.power_cuts += 1;
        self.disks.iter().for_each(|disk| disk.state().medium.cut_power());
        self.check_epochs();
        if one_in(3) {
            self.rot_a_superblock();
        }
        true
    }

    /// Replay passes over a batch of a lower epoch than the one before it, so no mount may ever go back in epochs. Loss
    /// from that takes too many crashes in a row to wait for.
    fn check_epochs(&self) {
        let medium = &self.disks[0].state().medium;
        let both_legs = |block| [0, 1].map(|leg| medium.read(block, leg));
        let log = (RESERVED_BLOCKS..).take(self.log_blocks as usize).flat_map(both_legs);
        let Some(highest) = log.filter_map(BatchHeader::decode).map(|header| header.epoch).max() else {
            return;
        };
        for found in SUPERBLOCK_COPIES
            .into_iter()
            .flat_map(both_legs)
            .map(Superblock::decode)
        {
            if let Found::Valid(Superblock { epoch, .. }) = found {
                assert!(
                    epoch + 1 >= highest,
                    "a mount could follow epoch {epoch}, and the log has {highest}"
                );
            }
        }
    }

    fn rot_a_superblock(&mut self) {
        let medium = &mut self.disks[fastrand::usize(..self.members.max(1))].state().medium;
        let valid = |block, leg| matches!(Superblock::decode(medium.read(block, leg)), Found::Valid(_));
        if SUPERBLOCK_COPIES
            .iter()
            .all(|&block| valid(block, 0) && valid(block, 1))
        {
            medium.alter(SUPERBLOCK_COPIES[fastrand::usize(..2)], |block| {
                block[fastrand::usize(..512)] ^= 0x10
            });
            self.tally.superblocks_rotted += 1;
        }
    }

    fn superblock_copies_differ(&self) -> bool {
        let medium = &self.disks[0].state().medium;
        medium.read(SUPERBLOCK_COPIES[0], 0) != medium.read(SUPERBLOCK_COPIES[1], 0)
    }

    fn disarm(&self) {
        for disk in &self.disks {
            let mut state = disk.state();
            (state.fault, state.faults_struck) = (None, 0);
        }
    }

    fn arm(&self, faults: &[Fault], countdown_max: u32) {
        let fault = (faults[fastrand::usize(..faults.len())], fastrand::u32(..countdown_max));
        self.disks[fastrand::usize(..self.members.max(1))].state().fault = Some(fault);
    }

    /// A host stays full across restarts, until someone makes room.
    fn fill_or_empty_a_host(&mut self) {
        if self.joining || one_in(3) {
            self.disks.iter().for_each(|disk| disk.state().host_blocks = usize::MAX);
        } else if one_in(12) {
            let mut state = self.disks[fastrand::usize(..self.members)].state();
            state.host_blocks = state.allocated.len() + fastrand::usize(..8);
            self.tally.full_hosts += 1;
        }
    }

    fn take_back_a_leg(&mut self) {
        for disk in &self.disks {
            if let Some(leg) = disk.state().medium.take_back_leg() {
                self.stale_leg = Some((disk.clone(), leg));
            }
        }
    }

    fn recover(&mut self) -> Option<Store<Disk>> {
        self.disarm();
        self.fill_or_empty_a_host();
        self.take_back_a_leg();
        if one_in(6) {
            // A corrupt read of a last batch that is not sealed cannot be told from a torn write.
            let faults = [
                Fault::FailedRead,
                Fault::FailedWrite,
                Fault::FailedFlush,
                Fault::CorruptRead,
            ];
            self.arm(&faults[..3 + usize::from(self.closed)], 6);
        }
        if self.superblock_copies_differ() && one_in(2) {
            // The mount may then miss the newer copy, which the next one sees.
            self.disarm();
            self.disks[0].state().fault = Some((Fault::FailedRead, fastrand::u32(..2)));
        }
        self.closed = false;
        let mut given = self.disks[..self.members + usize::from(self.joining)].to_vec();
        fastrand::shuffle(&mut given);
        let mut options = Options::new(
            if self.joining {
                Mode::CreateIfBlank
            } else {
                Mode::Existing
            },
            [0; 16],
        );
        fastrand::fill(&mut options.random);
        options.log_blocks = Some(self.log_blocks);
        let open = async move { Store::open(&given, options).await };

        let writes_before = total(&self.disks, |state| state.writes);
        let opened = match self.stormy && self.members > 0 {
            true if !one_in(8) => self.run_until_end(6, open),
            false if one_in(3) => self.run_until_end(12, open),
            _ => Some(block_on(open)),
        };
        match opened {
            // On a full host it could not settle the log, so the next mount may differ in what was not acknowledged.
            Some(Ok((store, _))) if store.status().refusal.is_some() => {
                assert!(store.status().refusal.unwrap().is_host_full());
                self.check_everything(
                    &store,
                    &self
                        .oracles
                        .iter()
                        .map(|oracle| Rc::new((**oracle).clone()))
                        .collect::<Vec<_>>(),
                );
            }
            Some(Ok((store, owner))) => {
                self.tally.stale_legs_levelled += u64::from(self.stale_leg.take().is_some());
                self.members += usize::from(std::mem::take(&mut self.joining));
                assert_eq!(store.devices().len(), self.members);
                self.disarm();
                spawn(owner.run());
                return Some(store);
            }
            Some(Err(_)) if total(&self.disks, |state| state.faults_struck) > 0 => {}
            Some(Err(OpenError::LegBehind { keep, .. })) if self.stale_leg.is_some() => {
                let (disk, leg) = self.stale_leg.take().unwrap();
                assert_eq!(keep, disk.leg(1 - leg).info().name);
                assert_eq!(total(&self.disks, |state| state.writes), writes_before);
                disk.state().medium.rebuild_leg(leg);
                self.tally.stale_legs_refused += 1;
            }
            // Formatting was cut short, and what it left is neither blank nor a store. The operator clears it.
            Some(Err(OpenError::NotBlank { device, .. } | OpenError::SuperblocksDamaged(device)))
                if self.joining && device.starts_with(&self.disks[self.members].info().name) =>
            {
                self.disks[self.members].state().medium.wipe();
            }
            Some(Err(error)) => panic!("the store does not open: {error}"),
            None => self.tally.cuts_in_recovery += u64::from(self.end_process()),
        }
        assert_eq!(scheduler::io_in_flight(), 0, "a failed open left I/O behind");
        None
    }

    fn check_everything(&mut self, store: &Store<Disk>, oracles: &[Rc<RefCell<Oracle>>]) {
        if let Some(free_bytes) = self.free_bytes.take() {
            assert_eq!(store.status().free_bytes, free_bytes, "space had leaked");
        }
        let local = data::local(store, 2, 1);
        for (bucket, oracle) in oracles.iter().enumerate() {
            let listing = oracle::list(&store.snapshot(), &bucket.to_string());
            oracle.borrow_mut().settle(&listing);
            for (name, found) in listing {
                let Some(content) = found.content else { continue };
                let bytes = block_on(data::read(&local, &content, 0..content.bytes())).unwrap();
                assert!(
                    bytes == oracle.borrow().certain[&name].bytes(),
                    "wrong bytes in {name:?}"
                );
            }
        }
    }

    fn work(&mut self, store: Store<Disk>) {
        if one_in(3) {
            self.arm(
                &[
                    Fault::FailedRead,
                    Fault::CorruptRead,
                    Fault::FailedWrite,
                    Fault::FailedFlush,
                    Fault::FailedFlush,
                ],
                24,
            );
        } else if let Some(mirror) = self.disks[..self.members]
            .iter()
            .find(|disk| disk.state().shows_legs && one_in(3))
        {
            mirror.state().fault = Some((Fault::LostLeg, fastrand::u32(..60)));
        }
        let locals = [(); 2].map(|()| data::local(&store, fastrand::usize(1..5), fastrand::usize(1..3)));
        let clients = self.oracles.iter().enumerate().map(|(bucket, oracle)| Client {
            local: locals[bucket % 2].clone(),
            disks: self.disks.clone(),
            bucket: bucket.to_string(),
            oracle: oracle.clone(),
            object_bytes_max: self.object_bytes_max,
            attribute_bytes_max: self.log_blocks as usize / 4 * BLOCK_BYTES / 2 - 1500,
        });
        let clients: Vec<_> = clients
            .map(|client| scheduler::start(client.run(fastrand::u32(..30))))
            .collect();
        let newcomer = self.disks.get(self.members).filter(|_| one_in(4)).cloned();
        self.joining = newcomer.is_some();
        self.tally.devices_added += u64::from(self.joining);

        let own = store.clone();
        let work = async move {
            let grow = async {
                let Some(disk) = newcomer else { return };
                for _ in 0..fastrand::u32(..100) {
                    yield_now().await;
                }
                let added = own.add_device(disk).await;
                assert!(
                    matches!(added, Ok(()) | Err(OpenError::Store(Error::Halted(_)))),
                    "{added:?}"
                );
            };
            join(join_all(clients), grow).await;
            for local in locals {
                local.close().await;
            }
        };
        let finished = self.run_until_end(80, work).is_some();
        self.tally.halts += u64::from(store.status().refusal.is_some());
        if store.devices().len() > self.members {
            (self.members, self.joining) = (self.members + 1, false);
        }
        for (bucket, oracle) in self.oracles.iter().enumerate() {
            oracle
                .borrow_mut()
                .observe(&oracle::list(&store.snapshot(), &bucket.to_string()));
        }
        if !finished {
            self.end_process();
            return;
        }
        if one_in(2) {
            scheduler::run_until_idle();
            self.free_bytes = Some(store.status())
                .filter(|status| status.refusal.is_none())
                .map(|status| status.free_bytes);
        }
        store.close();
        scheduler::run_until_idle();
        assert!(store.devices().is_empty(), "the owner never ended");
        self.closed = store.status().refusal == Some(Error::Closed);
        self.tally.clean_closes += 1;
    }
}
