//! Surviving a client that shrinks its file. Touching the lost part raises SIGBUS; the handler puts private zeros in
//! the mapping's place, so that the instruction can finish, and marks the mapping as poisoned.
//!
//! Invariants:
//! - A slot names a mapping only while that mapping exists, so the handler never replaces other memory.
//! - `SLOTS_POISONED` is not zero while any slot is poisoned.
//! - The handler takes no lock, and allocates nothing.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Mutex, PoisonError};

use crate::shm::SharedMemory;

/// The mappings of all clients together. The kernel's own default limit is 65,530 mappings.
pub const MAPPINGS_MAX: usize = 32_768;

/// How often in a row a fault outside client memory is passed on to the previous handler.
/// A fault that was not mended repeats at once. A drive that is plugged in again may also get its old address.
const FOREIGN_REPEATS_MAX: u32 = 10_000;

/// What the handler knows of one mapping.
struct Slot {
    /// The mapping's address, or zero while the slot is free.
    start: AtomicUsize,
    len: AtomicUsize,
    poisoned: AtomicBool,
}

/// How many slots are poisoned. That is almost always zero, which spares each I/O the way to its slot.
static SLOTS_POISONED: AtomicUsize = AtomicUsize::new(0);

impl Slot {
    fn poison(&self) {
        // Counted first, so that the count is never zero while the mark is set.
        SLOTS_POISONED.fetch_add(1, SeqCst);
        let was_poisoned = self.poisoned.swap(true, SeqCst);
        if was_poisoned {
            SLOTS_POISONED.fetch_sub(1, SeqCst);
        }
    }

    fn release(&self) {
        let was_poisoned = self.poisoned.swap(false, SeqCst);
        if was_poisoned {
            SLOTS_POISONED.fetch_sub(1, SeqCst);
        }
        self.start.store(0, Release);
    }

    /// The addresses of the slot's mapping, or `None` if the slot is free.
    fn addresses(&self) -> Option<Range<usize>> {
        let start = self.start.load(Acquire);
        let len = self.len.load(Acquire);
        // The second look rules out the length of a later owner of the slot.
        if start == 0 || self.start.load(Acquire) != start {
            return None;
        }
        Some(start..start + len)
    }
}

/// A fixed table, because a signal handler can take no lock.
static SLOTS: [Slot; MAPPINGS_MAX] = [const {
    Slot {
        start: AtomicUsize::new(0),
        len: AtomicUsize::new(0),
        poisoned: AtomicBool::new(false),
    }
}; MAPPINGS_MAX];
/// Held while a free slot is found and filled.
static CLAIMING: Mutex<()> = Mutex::new(());
/// The handler that was there before ours, if it takes a `siginfo_t`, and otherwise zero.
static PREVIOUS: AtomicUsize = AtomicUsize::new(0);

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Client memory that can be touched whatever the client does to it.
pub struct GuardedMemory {
    shm: SharedMemory,
    slot: &'static Slot,
}

impl GuardedMemory {
    /// Puts a mapping under the handler's guard, or returns `None` if the table is full.
    pub fn new(shm: SharedMemory) -> Option<Self> {
        let _claiming = CLAIMING.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = SLOTS.iter().find(|slot| slot.start.load(Acquire) == 0)?;
        slot.len.store(shm.bytes(), Release);
        slot.start.store(shm.start().addr(), Release);
        Some(Self { shm, slot })
    }

    #[inline]
    pub fn shm(&self) -> &SharedMemory {
        &self.shm
    }

    /// Marks the memory as no longer the client's own, so that all I/O on it fails.
    pub fn poison(&self) {
        self.slot.poison();
    }

    /// Whether the memory has been lost. Check this after an access, and before reporting that access as a success.
    #[inline]
    pub fn is_poisoned(&self) -> bool {
        // The handler runs on this thread, during the access. So the compiler must not move the check ahead of that.
        compiler_fence(SeqCst);
        SLOTS_POISONED.load(Acquire) != 0 && self.slot.poisoned.load(Acquire)
    }
}

impl Drop for GuardedMemory {
    fn drop(&mut self) {
        // This comes before `shm` is dropped, after which its addresses can pass to something else.
        self.slot.release();
    }
}

/// Puts private zeros in the place of the client's mapping that holds `address`, and returns whether it did.
fn replace_mapping_at(address: usize) -> bool {
    for slot in &SLOTS {
        let Some(mapping) = slot.addresses().filter(|mapping| mapping.contains(&address)) else {
            continue;
        };
        slot.poison();
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the span is a client's mapping, which the faulting code keeps alive and whose contents nobody trusts.
        let zeros = unsafe { libc::mmap(mapping.start as *mut c_void, mapping.len(), protection, flags, -1, 0) };
        return zeros != libc::MAP_FAILED;
    }
    false
}

/// Notes a fault outside client memory, and returns how often this thread has had that same fault just before.
fn count_foreign_fault(address: usize) -> u32 {
    thread_local! {
        static LAST_ADDRESS: Cell<usize> = const { Cell::new(0) };
        static REPEATS: Cell<u32> = const { Cell::new(0) };
    }
    let is_repeat = LAST_ADDRESS.replace(address) == address;
    let repeats = if is_repeat { REPEATS.get() + 1 } else { 0 };
    REPEATS.set(repeats);
    repeats
}

extern "C" fn on_sigbus(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` to a handler that was installed with `SA_SIGINFO`.
    let address = unsafe { (*info).si_addr() }.addr();
    if replace_mapping_at(address) {
        return;
    }
    // SPDK's handler mends the registers of an unplugged drive, and returns whether or not it has mended anything.
    let previous = PREVIOUS.load(Acquire);
    let repeats = count_foreign_fault(address);
    if previous != 0 && repeats < FOREIGN_REPEATS_MAX {
        // SAFETY: only handlers of this type are stored.
        let previous = unsafe { std::mem::transmute::<usize, Handler>(previous) };
        previous(signal, info, context);
    } else {
        // SAFETY: this is allowed in a handler. The instruction then faults again, and ends the process.
        unsafe { libc::signal(libc::SIGBUS, libc::SIG_DFL) };
    }
}

/// Puts the server's handler in front of the current one. Call it again whenever other code installs a handler.
pub fn install_sigbus_handler() {
    // SAFETY: all zeros is a valid `sigaction`.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: this only reads the current action, into a local.
    unsafe { libc::sigaction(libc::SIGBUS, std::ptr::null(), &raw mut action) };
    let current = action.sa_sigaction;
    let own = on_sigbus as Handler as usize;
    if current == own {
        return;
    }
    let is_function = current != libc::SIG_DFL && current != libc::SIG_IGN;
    let takes_siginfo = action.sa_flags & libc::SA_SIGINFO != 0;
    let previous = if is_function && takes_siginfo { current } else { 0 };
    PREVIOUS.store(previous, Release);

    action.sa_sigaction = own;
    action.sa_flags = libc::SA_SIGINFO;
    // SAFETY: the pointer is to a local, and the handler is async-signal-safe.
    unsafe { libc::sigaction(libc::SIGBUS, &raw const action, std::ptr::null_mut()) };
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_shrunk_file_poisons_its_mapping_and_no_other() {
        install_sigbus_handler();
        let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let [shrunk, healthy] = files.each_ref().map(|file| {
            file.set_len(8192).unwrap();
            GuardedMemory::new(SharedMemory::map(file.as_fd(), 8192).unwrap()).unwrap()
        });
        files[0].set_len(0).unwrap();
        shrunk.shm().write(5000, b"lost");
        healthy.shm().write(5000, b"kept");
        assert!(shrunk.is_poisoned());
        assert!(!healthy.is_poisoned());
    }

    #[test]
    fn another_handler_can_mend_one_address_again_and_again() {
        static REGISTERS: std::sync::OnceLock<std::fs::File> = std::sync::OnceLock::new();
        extern "C" fn mend(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
            REGISTERS.get().unwrap().set_len(4096).unwrap();
        }
        let file = REGISTERS.get_or_init(|| tempfile::tempfile().unwrap());
        install_sigbus_handler();
        PREVIOUS.store(mend as Handler as usize, Release);
        let registers = SharedMemory::map(file.as_fd(), 4096).unwrap();
        for _removal in 0..3 {
            file.set_len(0).unwrap();
            registers.write(0, b"doorbell");
            assert_eq!(file.metadata().unwrap().len(), 4096);
        }
    }
}
