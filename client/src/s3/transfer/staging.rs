//! Host memory of the client's own, through which a part passes if the route cannot reach the payload itself.
//!
//! Invariants:
//! - A piece of staging memory is either idle in the pool, or used by one part. So the pool holds at most as many
//!   pieces as parts have been staged at once.
//! - No server can still write to an idle piece.

use std::sync::{Arc, Mutex};

use crate::s3::error::Error;
use crate::s3::gpu::GpuMemory;
use crate::s3::memory::Memory;
use crate::s3::transport::ServerLink;

/// A piece is made larger than its first use needs, so that it is seldom replaced. Pages that stay unused cost nothing,
/// unless a NIC pins them.
const PIECE_BYTES_MIN: usize = 1 << 20;

/// Keeps staging memory from one part to the next, since registering it is slow.
pub struct StagingPool {
    link: Arc<ServerLink>,
    idle: Mutex<Vec<Memory>>,
}

impl StagingPool {
    pub fn new(link: Arc<ServerLink>) -> Self {
        let idle = Mutex::default();
        Self { link, idle }
    }

    /// Lends `work` at least `bytes` of host memory. The memory is pinned for `gpu`, if the payload is on one.
    pub fn lend<T>(
        &self,
        bytes: usize,
        gpu: Option<&GpuMemory>,
        work: impl FnOnce(&mut Memory) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut memory = self.take(bytes)?;
        assert!(!memory.is_in_doubt());
        if let Some(gpu) = gpu {
            memory.pin_for(gpu);
        }
        let result = work(&mut memory);
        if !memory.is_in_doubt() {
            self.idle.lock().unwrap().push(memory);
        }
        result
    }

    /// Takes the piece that was used last. If that is too small, it is freed, and a new piece takes its place.
    fn take(&self, bytes: usize) -> Result<Memory, Error> {
        let kept = self.idle.lock().unwrap().pop();
        match kept.filter(|memory| memory.len() >= bytes) {
            Some(memory) => Ok(memory),
            None => Memory::allocate(&self.link, bytes.next_power_of_two().max(PIECE_BYTES_MIN)),
        }
    }
}
