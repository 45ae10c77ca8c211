//! Mapping a client's memory, and opening it to the device. All of this blocks, and so runs on a helper thread.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::File;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use futures_channel::oneshot;
use gusli_wire::{Registration, SharedMemory};
use kantele_runtime::{Device, Helper, Memory, Reach, to_usize};
use rustix::fs::{SealFlags, fcntl_get_seals};

use crate::budget::{Budget, Claim};
use crate::fault_guard::{Guarded, MAPPINGS_MAX};
use crate::peer::Peer;
use crate::proof::{FileId, Unproven, open_proven};

/// Half of the address space.
const MAPPED_BYTES_MAX: u64 = 64 << 40;

pub enum Source {
    /// By its name, which has to be proven.
    Named(Registration),
    /// Whoever can pass a file has it.
    Passed(OwnedFd),
}

pub struct Mapping {
    /// How much of its start the device can use directly.
    pub direct_bytes: Cell<usize>,
    /// Whether an I/O's pages cannot be taken back before it ends.
    pub kernel_pins: bool,
    registration: Cell<Option<Box<dyn Send + Sync>>>,
    guarded: Arc<Guarded>,
    claims: Option<(Claim, Claim)>,
    helper: Helper,
}

impl Mapping {
    /// Takes the memory from hardware that has it, for good. The result is cancelled once that has been done.
    pub fn unregister(&self) -> oneshot::Receiver<()> {
        let (done, unregistered) = oneshot::channel();
        if let Some(registration) = self.registration.take() {
            self.direct_bytes.set(0);
            self.helper.detach(|| drop((registration, done)));
        }
        unregistered
    }
}

impl Deref for Mapping {
    type Target = Guarded;

    #[inline]
    fn deref(&self) -> &Guarded {
        &self.guarded
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Unmapping gigabytes takes long. The device lets go first.
        let parts = (self.registration.take(), self.guarded.clone(), self.claims.take());
        self.helper.detach(|| drop(parts));
    }
}

type User = (i32, Weak<Guarded>);

pub struct Mappings {
    /// Which process each named file has been mapped for, over all sessions.
    users: Mutex<HashMap<FileId, Vec<User>>>,
    count: Budget,
    bytes: Budget,
    pub helper: Helper,
}

fn guard(file: &File, bytes: u64) -> Result<Arc<Guarded>, Unproven> {
    let actual = file.metadata().map_err(Unproven::Map)?.len();
    // The kernel would round a mapping of huge pages up, over whatever lies behind it.
    if !kantele_runtime::is_in_memory(file) {
        return Err(Unproven::NotMemory);
    } else if actual < bytes {
        return Err(Unproven::Short {
            actual,
            announced: bytes,
        });
    }
    let memory = SharedMemory::map(file.as_fd(), to_usize(bytes)).map_err(Unproven::Map)?;
    Ok(Arc::new(Guarded::new(memory).ok_or(Unproven::Limit("mappings"))?))
}

impl Mappings {
    pub fn new() -> std::io::Result<Self> {
        let (count, bytes) = (Budget::new(MAPPINGS_MAX as u64), Budget::new(MAPPED_BYTES_MAX));
        Ok(Self {
            users: Mutex::default(),
            count,
            bytes,
            helper: Helper::new("gusli-mapper")?,
        })
    }

    /// `device` is absent for a ring.
    pub fn map<D: Device>(
        &self,
        peer: Peer,
        source: Source,
        bytes: u64,
        device: Option<D>,
    ) -> Result<Mapping, Unproven> {
        let claims = Some((
            self.count.claim(peer.pid, 1).ok_or(Unproven::Limit("mappings"))?,
            self.bytes
                .claim(peer.pid, bytes)
                .ok_or(Unproven::Limit("mapped bytes"))?,
        ));
        let (guarded, cannot_shrink) = match source {
            Source::Named(registration) => (self.map_named(peer, &registration, bytes)?, false),
            Source::Passed(file) => {
                // Only files in memory have seals. Touching any other could keep a reactor waiting for ever.
                let seals = fcntl_get_seals(&file).map_err(|_| Unproven::NotMemory)?;
                (guard(&file.into(), bytes)?, seals.contains(SealFlags::SHRINK))
            }
        };
        let whole = guarded.memory().span(0, guarded.memory().bytes());
        // SAFETY: the mapping is dropped after the registration, and no reference ever points into it.
        let reach = device.map(|device| unsafe { device.reach(Memory::new(whole, to_usize(bytes)), cannot_shrink) });
        let Reach {
            bytes,
            registration,
            kernel_pins,
        } = reach.unwrap_or_default();
        let (direct_bytes, registration) = (bytes.into(), registration.into());
        Ok(Mapping {
            direct_bytes,
            kernel_pins,
            registration,
            guarded,
            claims,
            helper: self.helper.clone(),
        })
    }

    /// If two processes turn out to share the file, neither's data is safe, and both lose it.
    fn map_named(&self, peer: Peer, registration: &Registration, bytes: u64) -> Result<Arc<Guarded>, Unproven> {
        let (file, id) = open_proven(peer, registration, bytes)?;
        let mapping = guard(&file, bytes)?;
        let mut files = self.users.lock().unwrap();
        files.retain(|_, users| {
            users.retain(|(_, mapping)| mapping.strong_count() > 0);
            !users.is_empty()
        });
        let users = files.entry(id).or_default();
        if let Some(&(other, _)) = users.iter().find(|(pid, _)| *pid != peer.pid) {
            users
                .iter()
                .filter_map(|(_, mapping)| mapping.upgrade())
                .for_each(|mapping| mapping.poison());
            return Err(Unproven::Shared(other));
        }
        users.push((peer.pid, Arc::downgrade(&mapping)));
        Ok(mapping)
    }
}
