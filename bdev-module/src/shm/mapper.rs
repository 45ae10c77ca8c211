//! Maps the memory of all clients, within each process's share. Mapping blocks, and so runs on a helper thread.
//!
//! Invariants:
//! - Every mapping holds a claim on the count of mappings and on the mapped bytes, made before the file is touched.
//! - A named file is served to one process only. If a second process turns out to map it, both lose it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use gusli_wire::{GuardedMemory, MAPPINGS_MAX, Registration, SharedMemory};
use kantele_runtime::{Device, Helper, is_in_memory, to_usize};
use rustix::fs::{SealFlags, fcntl_get_seals};

use super::mapping::Mapping;
use super::proof::{FileId, open_proven};
use super::refusal::MemoryRefused;
use crate::budget::Budget;
use crate::peer::{Peer, ProcessId};

/// The mapped bytes of all clients together: half of the address space.
const MAPPED_BYTES_MAX: u64 = 64 << 40;

/// How a client hands over its memory.
pub enum MemorySource {
    /// A stock client gives a name, which has to be proven.
    Named(Registration),
    /// A client of the extension passes the file itself. Whoever can pass a file has it, so there is nothing to prove.
    Passed(OwnedFd),
}

/// A mapping of a named file, and the process that it was made for.
struct NamedUse {
    pid: ProcessId,
    mapping: Weak<GuardedMemory>,
}

pub struct Mapper {
    /// The mappings of each named file, over all sessions.
    named_files: Mutex<HashMap<FileId, Vec<NamedUse>>>,
    mappings: Budget,
    mapped_bytes: Budget,
    /// The thread for [`Mapper::map`], for unmapping, and for whatever else of a session's blocks.
    pub helper: Helper,
}

impl Mapper {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            named_files: Mutex::default(),
            mappings: Budget::new(MAPPINGS_MAX as u64),
            mapped_bytes: Budget::new(MAPPED_BYTES_MAX),
            helper: Helper::new("gusli-mapper")?,
        })
    }

    /// Maps `bytes` of a client's memory, and opens it to the device. A ring has no device. This blocks.
    pub fn map<D: Device>(
        &self,
        peer: Peer,
        source: MemorySource,
        bytes: u64,
        device: Option<D>,
    ) -> Result<Mapping, MemoryRefused> {
        let Some(mapping_claim) = self.mappings.claim(peer.pid, 1) else {
            return Err(MemoryRefused::Limit("mappings"));
        };
        let Some(bytes_claim) = self.mapped_bytes.claim(peer.pid, bytes) else {
            return Err(MemoryRefused::Limit("mapped bytes"));
        };
        let mut cannot_shrink = false;
        let guarded = match source {
            MemorySource::Named(registration) => self.map_named(peer, &registration, bytes)?,
            MemorySource::Passed(file) => {
                // Only files in memory have seals. Touching any other could keep a reactor waiting for ever.
                let seals = fcntl_get_seals(&file).map_err(|_| MemoryRefused::NotMemory)?;
                cannot_shrink = seals.contains(SealFlags::SHRINK);
                map_guarded(&file.into(), bytes)?
            }
        };
        let claims = vec![mapping_claim, bytes_claim];
        Ok(Mapping::new(
            guarded,
            cannot_shrink,
            device,
            claims,
            self.helper.clone(),
        ))
    }

    fn map_named(
        &self,
        peer: Peer,
        registration: &Registration,
        bytes: u64,
    ) -> Result<Arc<GuardedMemory>, MemoryRefused> {
        let (file, file_id) = open_proven(peer, registration, bytes)?;
        let mapping = map_guarded(&file, bytes)?;

        let mut named_files = self.named_files.lock().unwrap();
        forget_unmapped(&mut named_files);
        let uses = named_files.entry(file_id).or_default();
        if let Some(other) = uses.iter().find(|other| other.pid != peer.pid) {
            // Each process may have overwritten the other's data, so neither's is safe.
            for earlier in uses.iter().filter_map(|earlier| earlier.mapping.upgrade()) {
                earlier.poison();
            }
            return Err(MemoryRefused::MappedByOther(other.pid));
        }
        uses.push(NamedUse {
            pid: peer.pid,
            mapping: Arc::downgrade(&mapping),
        });
        Ok(mapping)
    }
}

fn forget_unmapped(named_files: &mut HashMap<FileId, Vec<NamedUse>>) {
    named_files.retain(|_, uses| {
        uses.retain(|named| named.mapping.strong_count() > 0);
        !uses.is_empty()
    });
}

/// Maps the first `bytes` of a file, under the fault guard.
fn map_guarded(file: &File, bytes: u64) -> Result<Arc<GuardedMemory>, MemoryRefused> {
    let actual = file.metadata().map_err(MemoryRefused::Map)?.len();
    // The kernel would round a mapping of huge pages up, over whatever lies behind it.
    if !is_in_memory(file) {
        return Err(MemoryRefused::NotMemory);
    }
    if actual < bytes {
        return Err(MemoryRefused::Short {
            actual,
            announced: bytes,
        });
    }
    let shm = SharedMemory::map(file.as_fd(), to_usize(bytes)).map_err(MemoryRefused::Map)?;
    let guarded = GuardedMemory::new(shm).ok_or(MemoryRefused::Limit("mappings"))?;
    Ok(Arc::new(guarded))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use kantele_runtime::RamDisk;
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    /// A sparse file, which takes no memory until it is touched.
    fn file_of(bytes: u64) -> File {
        let file = File::from(memfd_create("buffer", MemfdFlags::ALLOW_SEALING).unwrap());
        file.set_len(bytes).unwrap();
        file
    }

    fn map(mapper: &Mapper, pid: i32, file: &File, bytes: u64) -> Result<Mapping, MemoryRefused> {
        let peer = Peer {
            pid: ProcessId(pid),
            uid: 0,
        };
        let source = MemorySource::Passed(file.try_clone().unwrap().into());
        mapper.map::<RamDisk>(peer, source, bytes, None)
    }

    fn wait_for_unmapping(mapper: &Mapper) {
        let mut caught_up = Box::pin(mapper.helper.run(|| ()));
        while caught_up.as_mut().now_or_never().is_none() {
            std::thread::yield_now();
        }
    }

    #[test]
    fn a_process_at_its_limit_of_mappings_keeps_no_other_from_mapping() {
        let mapper = Mapper::new().unwrap();
        let file = file_of(4096);
        let mut held: Vec<_> = (0..8192).map(|_| map(&mapper, 1, &file, 4096).unwrap()).collect();
        let refused = map(&mapper, 1, &file, 4096);
        assert!(matches!(refused, Err(MemoryRefused::Limit("mappings"))));
        map(&mapper, 2, &file, 4096).unwrap();

        held.pop();
        wait_for_unmapping(&mapper);
        map(&mapper, 1, &file, 4096).unwrap();
    }

    #[test]
    fn a_process_is_refused_more_than_its_share_of_bytes_and_keeps_no_claim_for_that() {
        let mapper = Mapper::new().unwrap();
        let over_share = (16 << 40) + 4096;
        let file = file_of(over_share);
        for _ in 0..=8192 {
            let refused = map(&mapper, 1, &file, over_share);
            assert!(matches!(refused, Err(MemoryRefused::Limit("mapped bytes"))));
        }
        map(&mapper, 1, &file, 4096).unwrap();
    }
}
