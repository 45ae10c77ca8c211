//! Surviving a client that shrinks its file. Touching the lost part raises SIGBUS; the handler puts private zeros in
//! the mapping's place, so that the instruction can finish, and marks the mapping as poisoned.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Mutex, PoisonError};

use gusli_wire::SharedMemory;

/// For all clients together. The kernel's own default limit is 65,530 mappings.
pub const MAPPINGS_MAX: usize = 32_768;

/// A fault that was not mended repeats at once. A drive that is plugged in again may also get its old address.
const FOREIGN_REPEATS_MAX: u32 = 10_000;

struct Slot {
    /// Zero while the slot is free.
    start: AtomicUsize,
    len: AtomicUsize,
    poisoned: AtomicBool,
}

/// Almost always zero, which spares each I/O the way to its slot.
static SLOTS_POISONED: AtomicUsize = AtomicUsize::new(0);

impl Slot {
    fn poison(&self) {
        // Counted first, so that the count is never zero while the mark is set.
        SLOTS_POISONED.fetch_add(1, SeqCst);
        SLOTS_POISONED.fetch_sub(self.poisoned.swap(true, SeqCst).into(), SeqCst);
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
static CLAIMING: Mutex<()> = Mutex::new(());
/// A handler that takes a `siginfo_t`, or zero.
static PREVIOUS: AtomicUsize = AtomicUsize::new(0);

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Client memory that can be touched whatever the client does to it.
pub struct Guarded {
    memory: SharedMemory,
    slot: &'static Slot,
}

impl Guarded {
    pub fn new(memory: SharedMemory) -> Option<Self> {
        let _claiming = CLAIMING.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = SLOTS.iter().find(|slot| slot.start.load(Acquire) == 0)?;

        slot.len.store(memory.bytes(), Release);
        slot.start.store(memory.span(0, 0).addr(), Release);
        Some(Self { memory, slot })
    }

    #[inline]
    pub fn memory(&self) -> &SharedMemory {
        &self.memory
    }

    pub fn poison(&self) {
        self.slot.poison();
    }

    /// Check this after the access, and before reporting success.
    #[inline]
    pub fn is_poisoned(&self) -> bool {
        compiler_fence(SeqCst);
        SLOTS_POISONED.load(Acquire) != 0 && self.slot.poisoned.load(Acquire)
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        SLOTS_POISONED.fetch_sub(self.slot.poisoned.swap(false, SeqCst).into(), SeqCst);
        // Before the field is dropped, and the addresses can pass to something else.
        self.slot.start.store(0, Release);
    }
}

fn replace_mapping_at(address: usize) -> bool {
    SLOTS.iter().any(|slot| {
        let (start, len) = (slot.start.load(Acquire), slot.len.load(Acquire));
        // The second look rules out the length of a later owner of the slot.
        if start == 0 || !(start..start + len).contains(&address) || slot.start.load(Acquire) != start {
            return false;
        }
        slot.poison();
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the span is a client's mapping, which the faulting code keeps alive and whose contents nobody trusts.
        unsafe {
            libc::mmap(
                start as *mut c_void,
                len,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            ) != libc::MAP_FAILED
        }
    })
}

extern "C" fn on_sigbus(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    thread_local! {
        /// Its address, and how often in a row that has faulted.
        static LAST_FOREIGN_FAULT: Cell<(usize, u32)> = const { Cell::new((0, 0)) };
    }
    // SAFETY: the kernel passes a valid `siginfo_t` to a handler that was installed with `SA_SIGINFO`.
    let address = unsafe { (*info).si_addr() }.addr();
    if replace_mapping_at(address) {
        return;
    }
    // SPDK's handler mends the registers of an unplugged drive, and returns whether or not it has mended anything.
    let previous = PREVIOUS.load(Acquire);
    let (last_address, repeats) = LAST_FOREIGN_FAULT.get();
    let repeats = if address == last_address { repeats + 1 } else { 0 };
    LAST_FOREIGN_FAULT.set((address, repeats));
    if previous != 0 && repeats < FOREIGN_REPEATS_MAX {
        // SAFETY: only handlers of this type are stored.
        unsafe { std::mem::transmute::<usize, Handler>(previous)(signal, info, context) };
    } else {
        // SAFETY: this is allowed in a handler. The instruction then faults again, and ends the process.
        unsafe { libc::signal(libc::SIGBUS, libc::SIG_DFL) };
    }
}

/// Puts the server's handler in front of the current one. Call it again whenever other code installs a handler.
pub fn install_sigbus_handler() {
    let own = on_sigbus as Handler as usize;
    // SAFETY: all zeros is a valid `sigaction`, both pointers are to locals, and the handler is async-signal-safe.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, std::ptr::null(), &raw mut action);
        if action.sa_sigaction == own {
            return;
        }
        let callable =
            action.sa_flags & libc::SA_SIGINFO != 0 && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction);
        PREVIOUS.store(if callable { action.sa_sigaction } else { 0 }, Release);
        (action.sa_sigaction, action.sa_flags) = (own, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGBUS, &raw const action, std::ptr::null_mut());
    }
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
            Guarded::new(SharedMemory::map(file.as_fd(), 8192).unwrap()).unwrap()
        });
        files[0].set_len(0).unwrap();
        shrunk.memory().write(5000, b"lost");
        healthy.memory().write(5000, b"kept");
        assert!(shrunk.is_poisoned() && !healthy.is_poisoned());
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
