//! One seed: a few devices, and a series of processes that each open the store, work, and come to some end.
//!
//! Invariants:
//! - At most one process has the disks, and it leaves no I/O and no task behind.
//! - A store that does not open has a reason that the world knows of.
//! - After every open, each bucket is as its oracle says, byte for byte.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use kantele_runtime::{Device, yield_now};

use super::cache_client::{self, CacheClient, CacheOracle};
use super::client::{Client, Surroundings};
use super::data;
use super::disk::{Disk, DiskState, Fault, total};
use super::groups::{GroupWatch, group_bytes_limit};
use super::ledger::Ledger;
use super::medium::Kind;
use super::oracle::{self, Oracle};
use super::scheduler::{self, block_on, one_in, one_of, spawn};
use super::tally::Tally;
use crate::format::{BLOCK_BYTES, BatchHeader, Found, RESERVED_BLOCKS, SUPERBLOCK_COPIES, Superblock};
use crate::{Content, Error, Features, Mode, OpenError, Options, Owner, Store};

const PROCESSES: u32 = 60;
/// More than a commit's records take beside their attributes.
const RECORD_OVERHEAD_BYTES: usize = 1478;

type Opened = Result<(Store<Disk>, Owner<Disk>), OpenError>;

/// A leg of a mirror that has come back after missing writes.
struct StaleLeg {
    disk: Disk,
    leg: usize,
}

#[derive(PartialEq, Eq)]
enum Crash {
    /// The process is killed, and what it wrote stays in the devices' caches.
    Kill,
    PowerCut,
}

pub struct World<'a> {
    tally: &'a mut Tally,
    disks: Vec<Disk>,
    /// The first so many disks are known to be in the store.
    members: usize,
    /// Whether the disk behind the members may be in the store too.
    is_joining: bool,
    log_blocks: u32,
    object_bytes_max: usize,
    /// Whether most recoveries end within their first writes, which finds what takes several crashes in a row.
    is_stormy: bool,
    /// One for each client. A client's bucket is named by its index here.
    oracles: Vec<Rc<RefCell<Oracle>>>,
    /// Present in a world that has a cache.
    cache_oracle: Option<Rc<RefCell<CacheOracle>>>,
    ledger: Ledger,
    /// Whether the last process closed a healthy store.
    was_closed: bool,
    /// The free space as the last process counted it, if that process came to rest.
    free_bytes: Option<u64>,
    /// Set until a mount has dealt with the leg.
    stale_leg: Option<StaleLeg>,
}

fn any_disk(index: usize, log_blocks: u32, data_blocks: Range<u64>) -> Disk {
    let blocks = RESERVED_BLOCKS + u64::from(log_blocks) + fastrand::u64(data_blocks);
    let kind = one_of(&[Kind::Mirror, Kind::Garbling]);
    let sector_bytes = one_of(&[512, 4096]);
    let disk = Disk::new(&format!("disk{index}"), kind, sector_bytes, blocks * BLOCK_BYTES as u64);
    disk.state().shows_legs = kind == Kind::Mirror && one_in(3);
    disk
}

impl<'a> World<'a> {
    /// Runs one seed, and panics if the store does wrong.
    pub fn run(seed: u64, tally: &'a mut Tally) {
        scheduler::reset(seed);
        let mut world = Self::new(tally);
        for _ in 0..PROCESSES {
            if let Some(store) = world.recover() {
                world.check_everything(&store, &world.oracles.clone());
                world.check_cache(&store, world.cache_oracle.as_deref());
                world.work(store);
            }
        }
        world.tally_disks();
    }

    fn new(tally: &'a mut Tally) -> Self {
        let log_blocks = fastrand::u32(16..48);
        // Few worlds have room for blobs with checksum tables, since those take long to check.
        let is_large = one_in(24);
        let data_blocks = if is_large { 400..900 } else { 50..160 };
        let disks: Vec<Disk> = (0..fastrand::usize(1..=4))
            .map(|index| any_disk(index, log_blocks, data_blocks.clone()))
            .collect();
        disks[0].state().groups = Some(GroupWatch::new(log_blocks));
        Self {
            tally,
            disks,
            members: 0,
            is_joining: true,
            log_blocks,
            object_bytes_max: if is_large { 1_500_000 } else { 150_000 },
            is_stormy: one_in(4),
            oracles: (0..fastrand::usize(1..=4)).map(|_| Rc::default()).collect(),
            cache_oracle: one_in(2).then(Rc::default),
            ledger: Ledger::default(),
            was_closed: false,
            free_bytes: None,
            stale_leg: None,
        }
    }

    fn tally_disks(&mut self) {
        self.tally.blocks_unmapped += total(&self.disks, |state| state.blocks_unmapped);
        let groups = self.disks[0].state().groups.take().expect("the log is watched");
        self.tally.groups_full_by_count += groups.full_by_count;
        self.tally.groups_full_by_bytes += groups.full_by_bytes;
    }

    fn writes(&self) -> u64 {
        total(&self.disks, |state| state.writes)
    }

    /// A member, or the first disk while the store has none.
    fn any_member(&self) -> &Disk {
        &self.disks[fastrand::usize(..self.members.max(1))]
    }
}

/// How a process ends.
impl World<'_> {
    /// Runs a task and returns its result, unless it is time for a crash first. That time comes soon after some write,
    /// and more often than by chance after one of a superblock.
    fn run_until_crash<T: 'static>(&mut self, writes_max: u64, task: impl Future<Output = T> + 'static) -> Option<T> {
        let result = spawn(task);
        let counter: fn(&DiskState) -> u64;
        let writes_allowed;
        if one_in(3) {
            counter = |state| state.superblock_writes;
            writes_allowed = fastrand::u64(1..9);
        } else {
            counter = |state| state.writes;
            writes_allowed = fastrand::u64(1..writes_max);
        }
        let last_write = total(&self.disks, counter) + writes_allowed;
        let mut steps_after_last_write = fastrand::u32(..one_of(&[2, 40]));

        while result.borrow().is_none() {
            if total(&self.disks, counter) >= last_write {
                if steps_after_last_write == 0 {
                    return None;
                }
                steps_after_last_write -= 1;
            }
            assert!(scheduler::step(), "deadlock");
            self.tally.steps += 1;
        }
        result.take()
    }

    fn crash(&mut self) -> Crash {
        scheduler::kill_process();
        if one_in(3) {
            self.tally.kills += 1;
            return Crash::Kill;
        }
        self.tally.power_cuts += 1;
        for disk in &self.disks {
            disk.state().medium.cut_power();
        }
        self.check_epochs();
        let [first, second] = self
            .superblock_copies()
            .map(|copy| copy.map(|superblock| superblock.features));
        self.tally.cuts_in_format_moves += u64::from(first.is_some() && second.is_some() && first != second);
        if one_in(3) {
            self.rot_a_superblock();
        }
        Crash::PowerCut
    }

    /// Replay passes over a batch of a lower epoch than the one before it, so no mount may ever go back in epochs. Loss
    /// from that takes too many crashes in a row to wait for.
    fn check_epochs(&self) {
        let medium = &self.disks[0].state().medium;
        let both_legs = |block| [medium.read(block, 0), medium.read(block, 1)];
        let log = RESERVED_BLOCKS..RESERVED_BLOCKS + u64::from(self.log_blocks);
        let headers = log.flat_map(both_legs).filter_map(BatchHeader::decode);
        let Some(highest) = headers.map(|header| header.epoch).max() else {
            return;
        };
        for copy in SUPERBLOCK_COPIES.into_iter().flat_map(both_legs) {
            if let Found::Valid(Superblock { epoch, .. }) = Superblock::decode(copy) {
                assert!(
                    epoch + 1 >= highest,
                    "a mount could follow epoch {epoch}, and the log has {highest}"
                );
            }
        }
    }

    /// The copies of device 0's superblock that are valid, as one leg has them.
    fn superblock_copies(&self) -> [Option<Superblock>; 2] {
        let medium = &self.disks[0].state().medium;
        SUPERBLOCK_COPIES.map(|block| match Superblock::decode(medium.read(block, 0)) {
            Found::Valid(superblock) => Some(superblock),
            _ => None,
        })
    }

    /// Damages one copy of a superblock, if the other is good.
    fn rot_a_superblock(&mut self) {
        let disk = self.any_member().clone();
        let medium = &mut disk.state().medium;
        let is_valid = |block, leg| matches!(Superblock::decode(medium.read(block, leg)), Found::Valid(_));
        let is_valid_on_both_legs = |block| is_valid(block, 0) && is_valid(block, 1);
        if SUPERBLOCK_COPIES.into_iter().all(is_valid_on_both_legs) {
            medium.alter(one_of(&SUPERBLOCK_COPIES), |block| {
                block[fastrand::usize(..512)] ^= 0x10
            });
            self.tally.superblocks_rotted += 1;
        }
    }
}

/// What goes wrong with the disks.
impl World<'_> {
    fn disarm(&self) {
        for disk in &self.disks {
            disk.state().disarm();
        }
    }

    fn arm(&self, faults: &[Fault], countdown_max: u32) {
        let countdown = fastrand::u32(..countdown_max);
        self.any_member().state().arm(one_of(faults), countdown);
    }

    fn arm_for_mount(&self) {
        if one_in(6) {
            let mut faults = vec![Fault::FailedRead, Fault::FailedWrite, Fault::FailedFlush];
            // A corrupt read of a last batch that is not sealed cannot be told from a torn write.
            if self.was_closed {
                faults.push(Fault::CorruptRead);
            }
            self.arm(&faults, 6);
        }
        if self.superblock_copies_differ() && one_in(2) {
            // The mount may then miss the newer copy, which the next one sees.
            self.disarm();
            self.disks[0].state().arm(Fault::FailedRead, fastrand::u32(..2));
        }
    }

    fn arm_for_work(&self) {
        const FAULTS: [Fault; 5] = [
            Fault::FailedRead,
            Fault::CorruptRead,
            Fault::FailedWrite,
            Fault::FailedFlush,
            Fault::FailedFlush,
        ];
        if one_in(3) {
            self.arm(&FAULTS, 24);
            return;
        }
        let is_unlucky_mirror = |disk: &&Disk| disk.state().shows_legs && one_in(3);
        if let Some(mirror) = self.disks[..self.members].iter().find(is_unlucky_mirror) {
            mirror.state().arm(Fault::LostLeg, fastrand::u32(..60));
        }
    }

    fn superblock_copies_differ(&self) -> bool {
        let medium = &self.disks[0].state().medium;
        medium.read(SUPERBLOCK_COPIES[0], 0) != medium.read(SUPERBLOCK_COPIES[1], 0)
    }

    /// A host stays full across restarts, until someone makes room.
    fn fill_or_empty_a_host(&mut self) {
        if self.is_joining || one_in(3) {
            for disk in &self.disks {
                disk.state().host_blocks = usize::MAX;
            }
        } else if one_in(12) {
            self.tally.full_hosts += 1;
            let mut state = self.any_member().state();
            state.host_blocks = state.allocated.len() + fastrand::usize(..8);
        }
    }

    fn take_back_a_leg(&mut self) {
        for disk in &self.disks {
            if let Some(leg) = disk.state().medium.take_back_leg() {
                let disk = disk.clone();
                self.stale_leg = Some(StaleLeg { disk, leg });
            }
        }
    }
}

/// Opening the store.
impl World<'_> {
    /// Starts a process, and returns the store if that opens it for writing.
    fn recover(&mut self) -> Option<Store<Disk>> {
        self.disarm();
        self.fill_or_empty_a_host();
        self.take_back_a_leg();
        self.arm_for_mount();
        self.was_closed = false;

        let writes_before = self.writes();
        match self.open() {
            Some(Ok((store, owner))) => match store.status().refusal {
                None => {
                    self.note_open(&store);
                    spawn(owner.run());
                    return Some(store);
                }
                Some(refusal) => self.check_halted(&store, &refusal),
            },
            Some(Err(error)) => self.mend(error, writes_before),
            None => {
                if self.crash() == Crash::PowerCut {
                    self.tally.cuts_in_recovery += 1;
                }
            }
        }
        assert_eq!(scheduler::io_in_flight(), 0, "a failed open left I/O behind");
        None
    }

    /// Returns `None` if it is time for a crash before the open has ended.
    fn open(&mut self) -> Option<Opened> {
        let mut given = self.disks[..self.members + usize::from(self.is_joining)].to_vec();
        fastrand::shuffle(&mut given);
        let mode = if self.is_joining {
            Mode::CreateIfBlank
        } else {
            Mode::Existing
        };
        let mut options = Options::new(mode, fastrand::u128(..).to_le_bytes());
        options.log_blocks = Some(self.log_blocks);
        let open = async move { Store::open(&given, options).await };

        let is_storm = self.is_stormy && self.members > 0;
        if is_storm && !one_in(8) {
            self.run_until_crash(6, open)
        } else if !is_storm && one_in(3) {
            self.run_until_crash(12, open)
        } else {
            Some(block_on(open))
        }
    }

    fn note_open(&mut self, store: &Store<Disk>) {
        if self.stale_leg.take().is_some() {
            self.tally.stale_legs_levelled += 1;
        }
        if self.is_joining {
            self.note_new_member();
        }
        assert_eq!(store.devices().len(), self.members);
        let [superblock, _] = self.superblock_copies();
        self.tally.mounts_with_spills += u64::from(superblock.is_some_and(|superblock| superblock.spills.is_some()));
        self.disarm();
    }

    fn note_new_member(&mut self) {
        self.members += 1;
        self.is_joining = false;
    }

    /// Checks a store that has opened on a full host. It could not settle the log, so the next mount may differ in what
    /// was not acknowledged, and the oracles must not learn from this one.
    fn check_halted(&mut self, store: &Store<Disk>, refusal: &Error) {
        assert!(refusal.is_host_full(), "the store opened halted: {refusal}");
        let copy = |oracle: &Rc<RefCell<Oracle>>| Rc::new(RefCell::clone(oracle));
        let copies: Vec<_> = self.oracles.iter().map(copy).collect();
        self.check_everything(store, &copies);
        self.check_cache(store, self.cache_oracle.as_deref().cloned().as_ref());
    }

    /// Does what an operator would about a store that does not open. Panics if the store had no reason.
    fn mend(&mut self, error: OpenError, writes_before: u64) {
        if total(&self.disks, |state| state.faults_struck) > 0 {
            return;
        }
        match error {
            OpenError::LegBehind { keep, .. } if self.stale_leg.is_some() => {
                let StaleLeg { disk, leg } = self.stale_leg.take().unwrap();
                assert_eq!(keep, disk.leg(1 - leg).info().name);
                assert_eq!(self.writes(), writes_before);
                disk.state().medium.rebuild_leg(leg);
                self.tally.stale_legs_refused += 1;
            }
            // Formatting was cut short, and what it left is neither blank nor a store.
            OpenError::NotBlank { device, .. } | OpenError::SuperblocksDamaged(device)
                if self.is_joining && device.starts_with(&self.disks[self.members].info().name) =>
            {
                self.disks[self.members].state().medium.wipe();
            }
            error => panic!("the store does not open: {error}"),
        }
    }

    /// Compares a store that has just opened with the oracles, and with the free space that the last process had.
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
                let expected = oracle.borrow().certain[&name].bytes();
                assert!(bytes == expected, "wrong bytes in {name:?}");
                self.check_features(store, &content);
            }
        }
    }

    /// A release that reads only format 1 must be kept out of a store that has anything else.
    fn check_features(&mut self, store: &Store<Disk>, content: &Content) {
        let features = store.status().features;
        if content.is_shared() {
            assert!(features.contains(Features::LINKS));
            self.tally.shared_objects_loaded += 1;
        }
        if content.pieces().any(|piece| piece.mapped().is_some()) {
            assert!(features.contains(Features::EXTENT_MAPS));
            self.tally.mapped_objects_loaded += 1;
        }
    }

    /// As [`World::check_everything`], for the cache.
    fn check_cache(&self, store: &Store<Disk>, oracle: Option<&RefCell<CacheOracle>>) {
        let Some(oracle) = oracle else { return };
        let local = data::local(store, 2, 1);
        let objects = oracle.borrow_mut().settle(&store.snapshot(), &self.ledger);
        for (object, expected) in objects {
            // A read ahead that was given up may still be in flight, and pin the object after its eviction.
            let _footprint = self.ledger.add_blob(expected.len());
            let bytes = block_on(data::read(&local, &object.content, 0..object.content.bytes())).unwrap();
            assert!(bytes == expected, "wrong bytes in the cached {:?}", object.key());
        }
    }
}

/// Adds a disk to the store after a while.
async fn grow(store: &Store<Disk>, newcomer: Option<Disk>) {
    let Some(disk) = newcomer else { return };
    for _ in 0..fastrand::u32(..100) {
        yield_now().await;
    }
    match store.add_device(disk).await {
        Ok(()) | Err(OpenError::Store(Error::Halted(_))) => {}
        Err(error) => panic!("the store does not grow: {error}"),
    }
}

/// Using the store.
impl World<'_> {
    /// Runs the clients, until they are done and the store is closed, or until a crash.
    fn work(&mut self, store: Store<Disk>) {
        self.arm_for_work();
        let surroundings = Rc::new(Surroundings {
            disks: self.disks.clone(),
            ledger: self.ledger.clone(),
            capacity_bytes: self.capacity_bytes(),
            object_bytes_max: self.object_bytes_max,
            attribute_bytes_max: group_bytes_limit(self.log_blocks) - RECORD_OVERHEAD_BYTES,
            full_stores: Cell::new(0),
            lists: Cell::new(0),
            links: Cell::new(0),
            expiries: Cell::new(0),
        });
        let clients = self.start_clients(&store, &surroundings);
        let newcomer = self.any_newcomer();
        let growing = store.clone();
        let work = async move {
            join(clients, grow(&growing, newcomer)).await;
        };
        let has_finished = self.run_until_crash(80, work).is_some();

        self.tally.full_stores += surroundings.full_stores.get();
        self.tally.lists += surroundings.lists.get();
        self.tally.renames_and_copies += surroundings.links.get();
        self.tally.expiries += surroundings.expiries.get();
        self.tally.evictions += cache_client::evictions(&store.snapshot());
        self.learn_from(&store);
        if has_finished {
            self.close(&store);
        } else {
            self.crash();
        }
    }

    /// What the members have beside their superblocks and the log.
    fn capacity_bytes(&self) -> u64 {
        let block_bytes = BLOCK_BYTES as u64;
        let usable_bytes = |disk: &Disk| disk.info().bytes() - RESERVED_BLOCKS * block_bytes;
        let all: u64 = self.disks[..self.members].iter().map(usable_bytes).sum();
        all - u64::from(self.log_blocks) * block_bytes
    }

    /// Starts the clients, as if on two threads. The future ends when they and their I/O have.
    fn start_clients(&self, store: &Store<Disk>, surroundings: &Rc<Surroundings>) -> impl Future<Output = ()> + use<> {
        let locals = [(); 2].map(|()| data::local(store, fastrand::usize(1..5), fastrand::usize(1..3)));
        let mut clients = Vec::new();
        for (index, oracle) in self.oracles.iter().enumerate() {
            let local = locals[index % locals.len()].clone();
            let client = Client::new(local, index.to_string(), oracle.clone(), surroundings.clone());
            clients.push(scheduler::start(client.run(fastrand::u32(..30)).boxed_local()));
        }
        if let Some(oracle) = &self.cache_oracle {
            let client = CacheClient {
                local: locals[1].clone(),
                oracle: oracle.clone(),
                surroundings: surroundings.clone(),
            };
            clients.push(scheduler::start(client.run(fastrand::u32(..40)).boxed_local()));
        }
        async move {
            join_all(clients).await;
            for local in locals {
                local.close().await;
            }
        }
    }

    /// Now and then, the next disk that is not in the store yet.
    fn any_newcomer(&mut self) -> Option<Disk> {
        let disk = self.disks.get(self.members)?;
        if !one_in(4) {
            return None;
        }
        self.is_joining = true;
        self.tally.devices_added += 1;
        Some(disk.clone())
    }

    /// Takes note of what the store shows at the end of its process. All of that must outlast a crash.
    fn learn_from(&mut self, store: &Store<Disk>) {
        if store.status().refusal.is_some() {
            self.tally.halts += 1;
        }
        if store.devices().len() > self.members {
            self.note_new_member();
        }
        for (bucket, oracle) in self.oracles.iter().enumerate() {
            let listing = oracle::list(&store.snapshot(), &bucket.to_string());
            oracle.borrow_mut().observe(&listing);
        }
    }

    fn close(&mut self, store: &Store<Disk>) {
        if one_in(2) {
            scheduler::run_until_idle();
            let status = store.status();
            if status.refusal.is_none() {
                self.free_bytes = Some(status.free_bytes);
            }
        }
        store.close();
        scheduler::run_until_idle();
        assert!(store.devices().is_empty(), "the owner never ended");
        self.was_closed = store.status().refusal == Some(Error::Closed);
        self.tally.clean_closes += 1;
    }
}
