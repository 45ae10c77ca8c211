//! The key with which a server reaches one piece of memory: making it, naming it in tokens, and revoking it.
//!
//! Invariants:
//! - Memory has at most one key at a time, of the kind that its client's route uses. The key is made when first needed.
//! - Each revocation starts a new generation. A request revokes only the generation that it was offered, so requests
//!   that fail together revoke their key once, and leave its successor alone.
//! - After a revocation the server cannot write to the memory, or else the memory is in doubt for good.
#![expect(unsafe_code)]

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use kantele_shm::Grant;
use kantele_token::{Peer, Token, Window};
use kantele_verbs::{Access, MemoryRegion};

use super::backing::{Backing, MemoryKind};
use crate::s3::error::Error;
use crate::s3::gpu::register_gpu_memory;
use crate::s3::transport::{PayloadRoute, ServerLink, ShimPairing};

enum MemoryKey {
    Rdma(MemoryRegion),
    Shm(Grant),
}

/// The number of keys that a piece of memory had lost when one of its keys was made.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct KeyGeneration(u64);

#[derive(Default)]
struct KeySlot {
    generation: KeyGeneration,
    key: Option<MemoryKey>,
}

/// A window of memory, opened to the server for one request.
pub struct WindowOffer {
    pub token: Token,
    /// In the shim's dialect: the pairing that the token names, which must live until the request has been answered.
    pub pairing: Option<ShimPairing>,
    /// The generation of the key in the token.
    pub generation: KeyGeneration,
}

/// The state of one piece of memory towards its server.
#[derive(Default)]
pub struct Registration {
    slot: Mutex<KeySlot>,
    /// Whether a server has failed to confirm that it has let go of the memory.
    is_in_doubt: AtomicBool,
}

impl MemoryKey {
    /// # Safety
    /// The key is dropped before the backing, and is named only in requests that borrow the memory.
    unsafe fn new(link: &ServerLink, backing: &Backing) -> Result<Self, Error> {
        match (&link.route, backing.kind()) {
            (PayloadRoute::Rdma(adapter), MemoryKind::Gpu(memory)) => {
                // SAFETY: the caller's promise is the same.
                let region = unsafe { register_gpu_memory(memory, adapter.device(), backing.len()) }?;
                Ok(Self::Rdma(region))
            }
            (PayloadRoute::Rdma(adapter), _) => {
                let start = backing.host_start().expect("it is not on a GPU");
                // SAFETY: the caller's promise is the same.
                let region = unsafe { adapter.device().register(start, backing.len(), Access::Remote) };
                Ok(Self::Rdma(region.map_err(Error::rdma)?))
            }
            (PayloadRoute::Shm { socket }, MemoryKind::Own(memory)) => {
                let grant = Grant::new(socket, memory.sealed(), &link.config.access_key, link.config.timeout);
                Ok(Self::Shm(grant.map_err(Error::system("share memory with the server"))?))
            }
            _ => Err(Error::Config("the transport cannot reach this memory".into())),
        }
    }
}

impl KeySlot {
    /// The key in the slot, which is made first if there is none.
    ///
    /// # Safety
    /// As for [`MemoryKey::new`].
    unsafe fn key(&mut self, link: &ServerLink, backing: &Backing) -> Result<&MemoryKey, Error> {
        let key = match self.key.take() {
            Some(key) => key,
            // SAFETY: the caller's promise is the same.
            None => unsafe { MemoryKey::new(link, backing) }?,
        };
        Ok(self.key.insert(key))
    }
}

impl Registration {
    /// Makes the key now, to find out whether it can be made.
    ///
    /// # Safety
    /// Every call is given the same backing, and this value is dropped before that backing.
    pub unsafe fn register(&self, link: &ServerLink, backing: &Backing) -> Result<(), Error> {
        let mut slot = self.slot.lock().unwrap();
        // SAFETY: the caller's promise covers the key, which is not named here.
        unsafe { slot.key(link, backing) }?;
        Ok(())
    }

    /// Makes a token for a range of the memory.
    ///
    /// # Safety
    /// As for [`Self::register`]. The token is used only while the range is borrowed, and exclusively for a download.
    pub unsafe fn offer(
        &self,
        link: &ServerLink,
        backing: &Backing,
        range: &Range<usize>,
    ) -> Result<WindowOffer, Error> {
        assert!(range.start < range.end && range.end <= backing.len());
        // A pairing can take a request to the server, so it is made before the slot is locked.
        let rdma_peer = match &link.route {
            PayloadRoute::Rdma(adapter) => Some(adapter.peer(&link.http)?),
            PayloadRoute::Shm { .. } | PayloadRoute::Http { .. } => None,
        };
        // A window of shared memory is named by its offset, and has no key of its own.
        let mut window = Window {
            address: range.start as u64,
            bytes: range.len() as u64,
            key: 0,
        };
        let mut slot = self.slot.lock().unwrap();
        // SAFETY: the caller's promise is the same.
        let (peer, pairing) = match unsafe { slot.key(link, backing) }? {
            MemoryKey::Shm(grant) => (Peer::Shm(grant.id), None),
            MemoryKey::Rdma(region) => {
                window.address += backing.address();
                window.key = region.remote_key();
                rdma_peer.expect("only an RDMA route makes such keys")
            }
        };
        Ok(WindowOffer {
            token: Token { peer, window },
            pairing,
            generation: slot.generation,
        })
    }

    /// Takes a key back, after a request that the server may still act on. Other requests that have the same key fail,
    /// and are sent again.
    pub fn revoke(&self, offered: KeyGeneration) {
        let mut slot = self.slot.lock().unwrap();
        assert!(offered.0 <= slot.generation.0);
        if slot.generation != offered {
            return;
        }
        slot.generation.0 += 1;
        match slot.key.take() {
            // The NIC refuses a region's key as soon as the region has been dropped.
            Some(MemoryKey::Rdma(region)) => drop(region),
            Some(MemoryKey::Shm(grant)) => {
                let is_confirmed = grant.revoke();
                if !is_confirmed {
                    self.is_in_doubt.store(true, Ordering::Relaxed);
                }
            }
            None => unreachable!("a generation that has been offered has a key until it is revoked"),
        }
    }

    /// Whether a stalled server may still write to the memory.
    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.load(Ordering::Relaxed)
    }
}
