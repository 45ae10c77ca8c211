//! What happens before SPDK's modules look at a new bdev for their own superblocks.
//!
//! - A *shielded* bdev is not examined at all, since a client may have written a superblock to it.
//! - A raid's leg on NVMe is *visited* first: this host registers with the namespace, so that the raid may write its
//!   superblock past the reservation of a store's owner.
//!
//! Invariants:
//! - Once `before_raid` has returned true for a bdev, the raid module is given that bdev exactly once.
//! - Only the latest round of visits ends them, so that no earlier round cuts it short.
#![expect(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::c_char;
use std::sync::Mutex;
use std::time::Duration;

use kantele_runtime::{BufferPool, Device, DeviceIo, Guard, PAGE_BYTES, Piece, sleep, spawn};
use spdk_sys as sys;

use super::bdev::{Bdev, Facts, Purpose, describe, reservation};
use super::text;
use super::thread::AppThread;

const RAID_SIGNATURE: &[u8] = b"SPDKRAID";
/// Long enough for a raid to assemble. A visit lasts for one or more of these.
const VISIT_TIME: Duration = Duration::from_secs(5);

/// The bdevs that no module may examine. A name is listed once for each reason.
static SHIELDED: Mutex<Vec<String>> = Mutex::new(Vec::new());

thread_local! {
    /// The bdevs on NVMe that have been found with a raid's superblock.
    static LEGS: RefCell<BTreeSet<String>> = const { RefCell::new(BTreeSet::new()) };
    /// The number of the latest round of visits.
    static LATEST_ROUND: Cell<u64> = const { Cell::new(0) };
}

/// Puts this file between the bdev layer and the modules. Call this before the application starts.
pub fn install() {
    // SAFETY: no other thread is running yet.
    unsafe { sys::kantele_examine_hook(Some(is_shielded), Some(before_raid)) };
}

/// Keeps raid, lvol and gpt from claiming a bdev because of what a client has written to it.
pub fn shield(name: &str) {
    SHIELDED.lock().unwrap().push(name.into());
}

/// Undoes one call of [`shield`].
pub fn unshield(name: &str) {
    let mut shielded = SHIELDED.lock().unwrap();
    if let Some(index) = shielded.iter().position(|listed| listed == name) {
        shielded.swap_remove(index);
    }
}

unsafe extern "C" fn is_shielded(name: *const c_char) -> bool {
    // SAFETY: the shim passes a bdev's name.
    let name = unsafe { text::from_c(name) };
    SHIELDED.lock().unwrap().contains(&name)
}

/// Returns whether the raid module must wait for `kantele_raid_examine`.
unsafe extern "C" fn before_raid(name: *const c_char) -> bool {
    // SAFETY: the shim passes a bdev's name.
    let name = unsafe { text::from_c(name) };
    let Some(app) = AppThread::of_main_worker() else {
        return false;
    };
    let Some(facts) = describe::by_name(app, &name) else {
        return false;
    };
    if !facts.layers().any(Facts::is_nvme) {
        return false;
    }
    let Some(bdev) = open(app, &name) else {
        return false;
    };
    spawn(async move {
        if has_raid_superblock(&bdev).await == Some(true) {
            LEGS.with_borrow_mut(|legs| legs.insert(name));
            begin_visits(app).await;
        }
        // SAFETY: this is the application thread, the descriptor keeps the bdev, and the shim expects this one call.
        unsafe { sys::kantele_raid_examine(bdev.as_open().descriptor.bdev()) };
    })
    .detach();
    true
}

fn open(app: AppThread, name: &str) -> Option<Bdev> {
    Bdev::open(app, name, Purpose::Read, || {}).ok()
}

struct NothingHeld;

impl Guard for NothingHeld {}

/// Whether a bdev's first block is a raid's superblock, or `None` if the block cannot be read.
async fn has_raid_superblock(bdev: &Bdev) -> Option<bool> {
    let bytes = (bdev.info().block_bytes as usize).next_multiple_of(PAGE_BYTES);
    let region = Bdev::allocate(bytes).ok()?;
    let buffer = BufferPool::new(region, bytes).try_acquire()?;
    let channel = bdev.channel().ok()?;
    let first_block = Piece {
        channel: &channel,
        device_offset: 0,
        within_buffer: 0..bytes,
    };
    let Ok(Some(buffer)) = DeviceIo::read(buffer, [first_block], NothingHeld).await else {
        return None;
    };
    Some(buffer.starts_with(RAID_SIGNATURE))
}

/// Visits every known leg. A raid writes to all its legs when the last one appears, which a former owner's reservation
/// would refuse.
async fn begin_visits(app: AppThread) {
    let round = LATEST_ROUND.get() + 1;
    LATEST_ROUND.set(round);
    for name in LEGS.with_borrow(BTreeSet::clone) {
        let Some(leg) = open(app, &name) else { continue };
        if let Err(cause) = reservation::begin_visit(app, leg.as_open()).await {
            log::warn!("bdev {name:?} may refuse the superblock of its raid: {cause}");
        }
    }
    spawn(end_visits(app, round)).detach();
}

/// Ends the visit to each leg once the leg's raid has settled.
///
/// A leg that is in no settled raid waits for an operator, whose calls make the raid write to it too. Any other visit
/// must end, or a raid on a standby could overwrite what the owner's raid has recorded.
async fn end_visits(app: AppThread, round: u64) {
    let is_latest_round = || LATEST_ROUND.get() == round;
    let mut visited = LEGS.with_borrow(BTreeSet::clone);
    while !visited.is_empty() && is_latest_round() {
        sleep(VISIT_TIME).await;
        let bdevs = describe::all(app);
        let still_exists = |leg: &String| bdevs.iter().any(|bdev| bdev.name == *leg);
        let has_settled = |leg: &String| bdevs.iter().any(|bdev| bdev.is_settled_raid_over(leg));
        visited.retain(still_exists);
        let settled: Vec<String> = visited.extract_if(.., has_settled).collect();
        for name in settled {
            if !is_latest_round() {
                return;
            }
            let Some(leg) = open(app, &name) else { continue };
            // The store's next owner removes a visitor that is left.
            let _ = reservation::end_visit(app, leg.as_open()).await;
        }
    }
}
