//! What happens before SPDK's modules look at a new bdev for their own superblocks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::time::Duration;

use kantele_runtime::{BufferPool, Device, DeviceIo, Guard, PAGE_BYTES, Piece, sleep, spawn};
use spdk_sys as sys;

use super::facts::Facts;
use super::{AppThread, Bdev, Purpose, reservation};

const RAID_SIGNATURE: &[u8] = b"SPDKRAID";
/// Long enough for a raid to assemble. A visit lasts for one or more of these.
const VISIT: Duration = Duration::from_secs(5);

/// The bdevs that no module may examine. A name is listed once for each reason.
static SHIELDED: Mutex<Vec<String>> = Mutex::new(Vec::new());

thread_local! {
    /// The bdevs on NVMe that have been found with a raid's superblock.
    static LEGS: RefCell<BTreeSet<String>> = const { RefCell::new(BTreeSet::new()) };
    static LATEST_VISIT: Cell<u64> = const { Cell::new(0) };
}

/// Keeps raid, lvol and gpt from claiming a bdev because of what a client has written to it.
pub fn shield(name: &str) {
    SHIELDED.lock().unwrap().push(name.into());
}

pub fn unshield(name: &str) {
    let mut shielded = SHIELDED.lock().unwrap();
    if let Some(index) = shielded.iter().position(|other| other == name) {
        shielded.swap_remove(index);
    }
}

unsafe extern "C" fn is_shielded(name: *const c_char) -> bool {
    // SAFETY: the shim passes a bdev's name.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    SHIELDED.lock().unwrap().iter().any(|other| *other == name)
}

struct NothingHeld;

impl Guard for NothingHeld {}

async fn has_raid_superblock(bdev: &Bdev) -> Option<bool> {
    let bytes = (bdev.info().block_bytes as usize).next_multiple_of(PAGE_BYTES);
    let buffer = BufferPool::new(Bdev::allocate(bytes).ok()?, bytes).try_acquire()?;
    let channel = bdev.channel().ok()?;
    let first_block = Piece {
        channel: &channel,
        device_offset: 0,
        within_buffer: 0..bytes,
    };
    Some(
        DeviceIo::read(buffer, [first_block], NothingHeld)
            .await
            .ok()??
            .starts_with(RAID_SIGNATURE),
    )
}

fn open_legs(app: AppThread, names: BTreeSet<String>) -> impl Iterator<Item = Bdev> {
    names
        .into_iter()
        .filter_map(move |name| Bdev::open(app, &name, Purpose::Read, || {}).ok())
}

/// A raid writes to all its legs when the last one appears, which a former owner's reservation would refuse.
async fn visit_legs(app: AppThread) {
    let visit = LATEST_VISIT.get() + 1;
    LATEST_VISIT.set(visit);
    for leg in open_legs(app, LEGS.with_borrow(Clone::clone)) {
        if let Err(cause) = reservation::begin_visit(app, &leg).await {
            log::warn!(
                "bdev {:?} may refuse the superblock of its raid: {cause}",
                leg.info().name
            );
        }
    }
    spawn(end_visits(app, visit)).detach();
}

/// A leg that is in no settled raid waits for an operator, whose calls make the raid write to it too. Any other visit
/// must end, or a raid on a standby could overwrite what the owner's raid has recorded.
async fn end_visits(app: AppThread, visit: u64) {
    let mut visited = LEGS.with_borrow(Clone::clone);
    while !visited.is_empty() {
        sleep(VISIT).await;
        let bdevs = Facts::all(app);
        visited.retain(|leg| bdevs.iter().any(|bdev| bdev.name == *leg));
        let settled = visited
            .extract_if(.., |leg| bdevs.iter().any(|bdev| bdev.is_settled_raid_over(leg)))
            .collect();
        for leg in open_legs(app, settled).take_while(|_| LATEST_VISIT.get() == visit) {
            // The store's next owner removes a visitor that is left.
            let _ = reservation::end_visit(app, &leg).await;
        }
        if LATEST_VISIT.get() != visit {
            return;
        }
    }
}

/// Returns whether the raid module must wait for `kantele_raid_examine`.
unsafe extern "C" fn before_raid(name: *const c_char) -> bool {
    // SAFETY: the shim passes a bdev's name.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
    let Some(app) = AppThread::of_main_worker() else {
        return false;
    };
    if !Facts::named(app, &name).is_some_and(|facts| facts.layers().any(Facts::is_nvme)) {
        return false;
    }
    let Ok(bdev) = Bdev::open(app, &name, Purpose::Read, || {}) else {
        return false;
    };
    spawn(async move {
        if has_raid_superblock(&bdev).await == Some(true) {
            LEGS.with_borrow_mut(|legs| legs.insert(name));
            visit_legs(app).await;
        }
        // SAFETY: this is the application thread, the descriptor keeps the bdev, and the shim expects this one call.
        unsafe { sys::kantele_raid_examine(bdev.0.descriptor.bdev()) };
    })
    .detach();
    true
}

/// Call this before the application starts.
pub fn install() {
    // SAFETY: no other thread is running yet.
    unsafe { sys::kantele_examine_hook(Some(is_shielded), Some(before_raid)) };
}
