//! The memory behind a `Buffer`.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use kantele_client::s3::SharedFile;
use kantele_shm::SealedMemory;
use memmap2::{Advice, MmapMut};

use super::extent::Extent;
use super::pools::Pool;

/// Smaller memory comes from the heap, since a process may have only some 65,000 mappings.
const MAPPED_BYTES_MIN: usize = 2 << 20;

/// As aligned as any tensor's elements need.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line {
    _bytes: [u8; 64],
}

enum Owner {
    Heap { _lines: Vec<Line> },
    Mapping { _mapping: MmapMut },
    // The pool is declared first, so that it goes before its memory.
    Shared { pool: Arc<Pool>, _memory: SealedMemory },
}

/// Zeroed host memory that stays in its place. It is only ever reached by its address.
pub struct Storage {
    pub extent: Extent,
    owner: Owner,
}

impl Storage {
    /// Ordinary memory, which is the fastest to fill for the first time.
    pub fn private(bytes: usize) -> io::Result<Self> {
        if bytes < MAPPED_BYTES_MIN {
            let mut lines = vec![Line { _bytes: [0; 64] }; bytes.div_ceil(size_of::<Line>())];
            return Ok(Self {
                extent: Extent::on_host(lines.as_mut_ptr().cast(), bytes),
                owner: Owner::Heap { _lines: lines },
            });
        }
        // Linux gives such a mapping the alignment of a huge page.
        let mut mapping = MmapMut::map_anon(bytes.checked_next_multiple_of(MAPPED_BYTES_MIN).unwrap_or(bytes))?;
        // Without huge pages it is only slower. The tail gets none, so that it takes no more RAM than it has bytes.
        let _ = mapping.advise_range(Advice::HugePage, 0, bytes - bytes % MAPPED_BYTES_MIN);
        Ok(Self {
            extent: Extent::on_host(mapping.as_mut_ptr(), bytes),
            owner: Owner::Mapping { _mapping: mapping },
        })
    }

    /// Memory that every transport reaches.
    pub fn shared(bytes: usize) -> io::Result<Self> {
        let memory = SealedMemory::new(bytes)?;
        let extent = Extent::on_host(memory.start(), bytes);
        let pool = Pool::new(extent, Ok(SharedFile::at_start_of(memory.as_fd())?));
        let owner = Owner::Shared { pool, _memory: memory };
        Ok(Self { extent, owner })
    }

    /// Copies as much of the start of other storage as both have, and returns how much that is.
    pub fn copy_front_of(&mut self, source: &Self) -> usize {
        let bytes = self.extent.bytes.min(source.extent.bytes);
        // SAFETY: these are two allocations, and each has so many bytes.
        unsafe {
            self.extent
                .host_start()
                .copy_from_nonoverlapping(source.extent.host_start(), bytes)
        };
        bytes
    }

    pub fn pool(&self) -> Option<&Arc<Pool>> {
        match &self.owner {
            Owner::Shared { pool, .. } => Some(pool),
            Owner::Heap { .. } | Owner::Mapping { .. } => None,
        }
    }
}
