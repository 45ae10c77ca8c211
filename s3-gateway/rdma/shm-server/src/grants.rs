//! The memory that clients have handed over, by the ids with which tokens name it.
//!
//! Invariants:
//! - Only memory that cannot make its user wait is ever mapped. Memory that shrinks is poisoned, and serves nobody again.
//! - A client learns that its memory is free only after every [`Grant`] of it has been dropped.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use gusli_wire::{GuardedMemory, SharedMemory};
use kantele_runtime::{StopToken, is_in_memory, to_usize};
use kantele_shm::{FENCE_BYTES, Fence};
use rustix::fs::{SealFlags, fcntl_get_seals};

use crate::client_memory::{Budgets, ClientMemory};
use crate::ledger::MemoryId;

/// For all grants together. Mappings cost address space, of which the process has 128 TiB.
const GRANTED_BYTES_MAX: u64 = 32 << 40;
const GRANT_BYTES_MAX: u64 = 2 << 40;

/// What a client sends to hand its memory over.
pub(crate) struct Greeting {
    pub file: File,
    /// Present from the protocol's second version on.
    pub fence: Option<File>,
    pub access_key: Vec<u8>,
}

pub(crate) struct GrantedMemory {
    pub memory: ClientMemory,
    pub fence: Option<Fence>,
    is_revoked: AtomicBool,
    /// The one access key whose requests may name the memory.
    access_key: Vec<u8>,
}

impl GrantedMemory {
    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Relaxed) || self.fence.as_ref().is_some_and(Fence::is_closed)
    }
}

/// The right to use one client's memory.
#[derive(Clone)]
pub struct Grant {
    pub(crate) granted: Arc<GrantedMemory>,
    /// Keeps the client from learning that its memory is free. Declared last, so that `granted` goes before it.
    _in_use: StopToken,
}

/// The grants of all sockets.
#[derive(Default)]
pub struct Grants {
    by_id: Mutex<HashMap<u128, Grant>>,
    /// The paths of the sockets that take memory, oldest first.
    sockets: Mutex<Vec<PathBuf>>,
}

fn check_is_sealed(file: &File) -> io::Result<()> {
    let cannot_shrink = fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    if cannot_shrink && is_in_memory(file) {
        return Ok(());
    }
    Err(io::Error::other(
        "the file is not a memfd of ordinary pages with F_SEAL_SHRINK",
    ))
}

/// Touching any other kind of file can wait for ever. That goes for huge pages too.
fn check_is_in_memory(file: &File) -> io::Result<()> {
    if is_in_memory(file) {
        return Ok(());
    }
    Err(io::Error::other(
        "the file is not on tmpfs, nor a memfd of ordinary pages",
    ))
}

fn map_fence(file: &File) -> io::Result<Fence> {
    check_is_sealed(file)?;
    if file.metadata()?.len() < FENCE_BYTES as u64 {
        return Err(io::Error::other("the fence is too short"));
    }
    Fence::map(file.as_fd())
}

/// Knowing a grant's id is what allows its use, so the id must not be guessed.
fn secret_id() -> io::Result<u128> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(u128::from_ne_bytes(id))
}

impl Grants {
    /// The grant of this id, if it was made for this access key.
    pub fn find(&self, id: u128, access_key: &str) -> Option<Grant> {
        let by_id = self.by_id.lock().unwrap();
        let grant = by_id.get(&id)?;
        (grant.granted.access_key == access_key.as_bytes()).then(|| grant.clone())
    }

    /// The socket that clients are told of.
    pub fn socket(&self) -> Option<PathBuf> {
        self.sockets.lock().unwrap().first().cloned()
    }

    pub(crate) fn add_socket(&self, path: PathBuf) {
        self.sockets.lock().unwrap().push(path);
    }

    pub(crate) fn remove_socket(&self, path: &Path) {
        self.sockets.lock().unwrap().retain(|own| own != path);
    }

    fn granted_bytes(&self) -> u64 {
        let by_id = self.by_id.lock().unwrap();
        by_id.values().map(|grant| grant.granted.memory.bytes() as u64).sum()
    }

    /// Maps a client's file, which blocks, and returns the id of its grant.
    pub(crate) fn add(&self, greeting: Greeting, budgets: Arc<Budgets>, in_use: StopToken) -> io::Result<u128> {
        let file = &greeting.file;
        let fence = greeting.fence.as_ref().map(map_fence).transpose()?;
        match fence {
            Some(_) => check_is_in_memory(file)?,
            None => check_is_sealed(file)?,
        }
        let metadata = file.metadata()?;
        let bytes = metadata.len();
        let bytes_max = GRANT_BYTES_MAX.min(GRANTED_BYTES_MAX.saturating_sub(self.granted_bytes()));
        if bytes == 0 || bytes > bytes_max {
            return Err(io::Error::other(
                "the file is empty, or too much memory has been handed over",
            ));
        }

        let mapping = SharedMemory::map(file.as_fd(), to_usize(bytes))?;
        let memory_id = MemoryId {
            device: metadata.dev(),
            inode: metadata.ino(),
            bytes: mapping.bytes(),
        };
        let mapping = GuardedMemory::new(mapping).ok_or_else(|| io::Error::other("there are too many mappings"))?;
        let granted = GrantedMemory {
            memory: ClientMemory::new(mapping, memory_id, budgets),
            fence,
            is_revoked: AtomicBool::new(false),
            access_key: greeting.access_key,
        };
        let grant = Grant {
            granted: Arc::new(granted),
            _in_use: in_use,
        };
        let id = secret_id()?;
        self.by_id.lock().unwrap().insert(id, grant);
        Ok(id)
    }

    /// Ends a grant: new requests do not find it, and running ones fail at their next copy. The caller gets the memory,
    /// so that it can choose where that is unmapped.
    pub(crate) fn revoke(&self, id: u128) -> Arc<GrantedMemory> {
        let grant = self.by_id.lock().unwrap().remove(&id);
        let granted = grant.expect("only its own connection revokes a grant").granted;
        granted.is_revoked.store(true, Relaxed);
        granted
    }
}
