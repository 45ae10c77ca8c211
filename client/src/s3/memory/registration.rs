//! The key with which a server reaches one piece of memory: making it, naming it in tokens, and revoking it.
//!
//! Invariants:
//! - Memory has at most one key at a time in each key space, of the kind that the route there uses. The key is made when
//!   first needed.
//! - Each revocation starts a new generation. A request revokes only the generation that it was offered, so requests
//!   that fail together revoke their key once, and leave its successor alone.
//! - After a revocation a NIC cannot reach the memory. A grant of shared memory says when the server has let go.
//! - No slot is locked while a server is waited for.
#![expect(unsafe_code)]

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use kantele_shm::Grant;
use kantele_token::{Peer, Token, Window};
use kantele_verbs::{Access, MemoryRegion};
use rustix::event::PollFlags;

use super::backing::{Backing, MemoryKind};
use crate::s3::control;
use crate::s3::error::Error;
use crate::s3::gpu::register_gpu_memory;
use crate::s3::transport::{KeySpace, PayloadRoute, ServerLink, ShimPairing, connect_unix};

enum MemoryKey {
    Rdma(MemoryRegion),
    Shm(Arc<Grant>),
}

/// The number of keys that a piece of memory had lost when one of its keys was made.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct KeyGeneration(u64);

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
    /// The address by which a token names the memory's first byte.
    pub address_of_start: u64,
    /// The grant that the token names, if it is one of shared memory.
    pub(super) grant: Option<Arc<Grant>>,
    /// The generation of the key in the token.
    generation: KeyGeneration,
    key_space: KeySpace,
}

/// The state of one piece of memory in one key space.
#[derive(Default)]
struct Keyring {
    slot: Mutex<KeySlot>,
    /// Held while a key is made, so that the threads that need one share it.
    making: Mutex<()>,
}

/// The state of one piece of memory towards its servers.
#[derive(Default)]
pub struct Registration {
    keyrings: Mutex<Vec<(KeySpace, Arc<Keyring>)>>,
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
            (PayloadRoute::Shm { socket, version }, _) if let Some((file, _)) = backing.file() => {
                let config = &link.config;
                let until_readable =
                    |connection: BorrowedFd<'_>| control::until_ready(connection, PollFlags::IN, config.timeout);
                let grant = connect_unix(socket, config.timeout)
                    .and_then(|connection| Grant::new(connection, *version, file, &config.access_key, until_readable));
                let grant = grant.map_err(Error::system("share memory with the server"))?;
                Ok(Self::Shm(Arc::new(grant)))
            }
            _ => Err(Error::Config("the transport cannot reach this memory".into())),
        }
    }
}

impl Keyring {
    /// The slot, with a key in it.
    ///
    /// # Safety
    /// As for [`MemoryKey::new`].
    unsafe fn filled_slot(&self, link: &ServerLink, backing: &Backing) -> Result<MutexGuard<'_, KeySlot>, Error> {
        let slot_if_filled = || Some(self.slot.lock().unwrap()).filter(|slot| slot.key.is_some());
        if let Some(slot) = slot_if_filled() {
            return Ok(slot);
        }
        let _making = control::lock(&self.making)?;
        if let Some(slot) = slot_if_filled() {
            return Ok(slot);
        }
        // SAFETY: the caller's promise is the same.
        let key = unsafe { MemoryKey::new(link, backing) }?;
        let mut slot = self.slot.lock().unwrap();
        slot.key = Some(key);
        Ok(slot)
    }
}

impl Registration {
    fn keyring(&self, key_space: KeySpace) -> Arc<Keyring> {
        let mut keyrings = self.keyrings.lock().unwrap();
        if let Some((_, keyring)) = keyrings.iter().find(|(known, _)| *known == key_space) {
            return keyring.clone();
        }
        let keyring = Arc::<Keyring>::default();
        keyrings.push((key_space, keyring.clone()));
        keyring
    }

    /// Makes the key now, to find out whether it can be made.
    ///
    /// # Safety
    /// Every call is given the same backing, and this value is dropped before that backing.
    pub unsafe fn register(&self, link: &ServerLink, backing: &Backing) -> Result<(), Error> {
        let keyring = self.keyring(link.key_space);
        // SAFETY: the caller's promise covers the key, which is not named here. The keyring does not outlive `self`.
        unsafe { keyring.filled_slot(link, backing) }.map(drop)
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
        let keyring = self.keyring(link.key_space);
        // SAFETY: the caller's promise is the same. The keyring does not outlive `self`.
        let slot = unsafe { keyring.filled_slot(link, backing) }?;
        let offer = |peer, address_of_start, key| WindowOffer {
            token: Token {
                peer,
                window: Window {
                    address: address_of_start + range.start as u64,
                    bytes: range.len() as u64,
                    key,
                },
            },
            pairing: None,
            address_of_start,
            grant: None,
            generation: slot.generation,
            key_space: link.key_space,
        };
        Ok(match slot.key.as_ref().expect("the slot is filled") {
            // A window of shared memory is named by its offset in the file, and has no key of its own.
            MemoryKey::Shm(grant) => {
                let (_, file_offset) = backing.file().expect("only a file is granted");
                WindowOffer {
                    grant: Some(grant.clone()),
                    ..offer(Peer::Shm(grant.id), file_offset, 0)
                }
            }
            MemoryKey::Rdma(region) => {
                let (peer, pairing) = rdma_peer.expect("only an RDMA route makes such keys");
                WindowOffer {
                    pairing,
                    ..offer(peer, backing.address(), region.remote_key())
                }
            }
        })
    }

    /// Takes a key back, after a request that the server may still act on. Other requests that have the same key fail,
    /// and are sent again.
    pub fn revoke(&self, offer: &WindowOffer) {
        let keyring = self.keyring(offer.key_space);
        let mut slot = keyring.slot.lock().unwrap();
        assert!(offer.generation.0 <= slot.generation.0);
        if slot.generation != offer.generation {
            return;
        }
        slot.generation.0 += 1;
        match slot.key.take() {
            // The NIC refuses a region's key as soon as the region has been dropped.
            Some(MemoryKey::Rdma(region)) => drop(region),
            Some(MemoryKey::Shm(grant)) => grant.revoke(),
            None => unreachable!("a generation that has been offered has a key until it is revoked"),
        }
    }

    pub fn note_doubt(&self) {
        self.is_in_doubt.store(true, Ordering::Relaxed);
    }

    /// Whether a stalled server may still write to the memory.
    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.load(Ordering::Relaxed)
    }
}
