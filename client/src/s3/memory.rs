//! Memory that payloads move to and from, and the key with which a server reaches it.
#![expect(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use kantele_rdma::shared::{Grant, SealedMemory};
use kantele_rdma::token::{Peer, Token, Window};
use kantele_rdma::verbs::MemoryRegion;

use super::Error;
use super::client::Inner;
use super::gpu::{GpuMemory, Pinned};
use super::rdma::Pairing;
use super::route::Route;

enum Backing {
    Own(SealedMemory),
    /// With exposed provenance.
    Borrowed(usize),
    Gpu(GpuMemory),
}

enum Key {
    Rdma(MemoryRegion),
    Shared(Grant),
}

/// Host or GPU memory of one [`Client`](super::Client). It is registered when first used, which is slow: keep it.
pub struct Memory {
    // These two go before the memory does.
    /// With the number of keys that have been revoked.
    key: Mutex<(u64, Option<Key>)>,
    pinned: Option<Pinned>,
    backing: Backing,
    bytes: usize,
    /// A server has not confirmed that it let go of it.
    is_in_doubt: AtomicBool,
    pub(super) client: Arc<Inner>,
}

/// A token for one request.
pub struct Offer {
    pub token: Token,
    pub pairing: Option<Pairing>,
    pub generation: u64,
}

impl Memory {
    fn new(client: Arc<Inner>, backing: Backing, bytes: usize) -> Self {
        Self {
            key: Mutex::default(),
            pinned: None,
            backing,
            bytes,
            is_in_doubt: AtomicBool::new(false),
            client,
        }
    }

    pub(super) fn on_host(client: Arc<Inner>, bytes: usize) -> Result<Self, Error> {
        Ok(Self::new(
            client,
            Backing::Own(SealedMemory::new(bytes).map_err(Error::system("allocate memory"))?),
            bytes,
        ))
    }

    pub(super) fn on_gpu(client: Arc<Inner>, memory: GpuMemory, bytes: usize) -> Self {
        Self::new(client, Backing::Gpu(memory), bytes)
    }

    /// # Safety
    /// As for [`Client::adopt`](super::Client::adopt).
    pub(super) unsafe fn borrowed(client: Arc<Inner>, start: *mut u8, bytes: usize) -> Self {
        Self::new(client, Backing::Borrowed(start.expose_provenance()), bytes)
    }

    pub fn len(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    fn host_start(&self) -> Option<*mut u8> {
        match &self.backing {
            Backing::Own(memory) => Some(memory.start()),
            Backing::Borrowed(start) => Some(std::ptr::with_exposed_provenance_mut(*start)),
            Backing::Gpu(_) => None,
        }
    }

    /// `None` for GPU memory.
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: it is mapped, and a server writes to it only during a call that borrows it exclusively.
        self.host_start()
            .map(|start| unsafe { std::slice::from_raw_parts(start, self.bytes) })
    }

    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: the borrow is exclusive.
        unsafe { self.span_mut(0..self.bytes) }
    }

    /// # Safety
    /// Nothing else uses that range while the result lives.
    #[expect(clippy::mut_from_ref)]
    pub(super) unsafe fn span_mut(&self, range: Range<usize>) -> Option<&mut [u8]> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        // SAFETY: the range is inside the mapping, and the caller has it alone.
        self.host_start()
            .map(|start| unsafe { std::slice::from_raw_parts_mut(start.add(range.start), range.len()) })
    }

    pub(super) fn gpu(&self) -> Option<&GpuMemory> {
        if let Backing::Gpu(memory) = &self.backing {
            Some(memory)
        } else {
            None
        }
    }

    /// The device pointer of GPU memory.
    pub fn gpu_address(&self) -> Option<u64> {
        self.gpu().map(|memory| memory.address)
    }

    fn inside(&self, offset: usize, bytes: usize) -> Result<Range<usize>, Error> {
        offset
            .checked_add(bytes)
            .filter(|end| *end <= self.bytes)
            .map(|end| offset..end)
            .ok_or(Error::BadRange)
    }

    /// Copies out of memory of either kind.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<(), Error> {
        let range = self.inside(offset, target.len())?;
        self.as_slice().inspect(|bytes| target.copy_from_slice(&bytes[range]));
        self.gpu().map_or(Ok(()), |memory| memory.read(offset, target))
    }

    pub fn write(&mut self, offset: usize, source: &[u8]) -> Result<(), Error> {
        let range = self.inside(offset, source.len())?;
        self.as_mut_slice()
            .into_iter()
            .for_each(|bytes| bytes[range.clone()].copy_from_slice(source));
        self.gpu().map_or(Ok(()), |memory| memory.write(offset, source))
    }

    pub(super) fn pin_for(&mut self, gpu: &GpuMemory) {
        if let (None, Some(start)) = (&self.pinned, self.host_start()) {
            // SAFETY: the pin is dropped before the memory.
            self.pinned = unsafe { gpu.pin(start, self.bytes) };
        }
    }

    fn new_key(&self) -> Result<Key, Error> {
        let Inner { config, route, .. } = &*self.client;
        match (route, &self.backing) {
            (Route::Rdma(adapter), Backing::Gpu(memory)) => {
                // SAFETY: the key is dropped before the memory.
                unsafe { memory.register(&adapter.device, self.bytes) }.map(Key::Rdma)
            }
            (Route::Rdma(adapter), _) => {
                let start = self.host_start().expect("it is not on a GPU");
                // SAFETY: the key is dropped before the memory, and is named only in requests that borrow the memory.
                unsafe { adapter.device.register(start, self.bytes, true) }
                    .map(Key::Rdma)
                    .map_err(Error::rdma)
            }
            (Route::Shared(socket), Backing::Own(memory)) => {
                Grant::new(socket, memory, &config.access_key, config.timeout)
                    .map(Key::Shared)
                    .map_err(Error::system("share memory with the server"))
            }
            _ => Err(Error::Config("the transport cannot reach this memory".into())),
        }
    }

    /// Whether payloads go straight to and from it. Otherwise they pass through host memory of the client's own.
    pub fn is_direct(&self) -> bool {
        self.staging_reason().is_none()
    }

    /// Why it is not [direct](Self::is_direct). GPU memory that is not registered yet is tried, to find out.
    pub fn staging_reason(&self) -> Option<String> {
        match (&self.client.route, &self.backing) {
            (Route::Rdma(_), Backing::Gpu(_)) => {
                let (_, slot) = &mut *self.key.lock().unwrap();
                self.key_in(slot).err().map(|cause| cause.to_string())
            }
            (Route::Http(_), Backing::Gpu(_)) => Some("HTTP cannot reach GPU memory".into()),
            (Route::Shared(_), Backing::Gpu(_)) => Some("GPU memory cannot be shared with the server".into()),
            (Route::Shared(_), Backing::Borrowed(_)) => Some("adopted memory cannot be shared with the server".into()),
            _ => None,
        }
    }

    /// The key in the slot, which is made first if there is none.
    fn key_in<'a>(&self, slot: &'a mut Option<Key>) -> Result<&'a Key, Error> {
        let key = slot.take().map_or_else(|| self.new_key(), Ok)?;
        Ok(slot.insert(key))
    }

    pub(super) fn offer(&self, range: &Range<usize>) -> Result<Offer, Error> {
        let (peer, pairing) = match &self.client.route {
            Route::Rdma(adapter) => adapter
                .peer(&self.client.http)
                .map(|(peer, pairing)| (Some(peer), pairing))?,
            _ => (None, None),
        };
        let (generation, slot) = &mut *self.key.lock().unwrap();
        let key = self.key_in(slot)?;
        let start = self
            .host_start()
            .map(|start| start.addr() as u64)
            .or(self.gpu_address());
        let (peer, start, key) = match (key, peer.zip(start)) {
            (Key::Rdma(region), Some((peer, start))) => (peer, start, region.remote_key()),
            (Key::Shared(grant), _) => (Peer::Shared(grant.id), 0, 0),
            (Key::Rdma(_), None) => unreachable!("only an RDMA route makes such keys"),
        };
        let window = Window {
            address: start + range.start as u64,
            bytes: range.len() as u64,
            key,
        };
        Ok(Offer {
            token: Token { peer, window },
            pairing,
            generation: *generation,
        })
    }

    /// After a request that was not answered, and that the server may therefore still act on.
    /// Other requests with this key fail, and are sent again.
    pub(super) fn revoke(&self, offered: u64) {
        let (generation, slot) = &mut *self.key.lock().unwrap();
        if *generation == offered {
            *generation += 1;
            if let Some(Key::Shared(grant)) = slot.take()
                && !grant.revoke()
            {
                self.is_in_doubt.store(true, Relaxed);
            }
        }
    }

    /// Moves away from pages that a stalled server may still write to.
    pub(super) fn settle(&mut self) -> Result<(), Error> {
        if *self.is_in_doubt.get_mut() {
            let mut fresh = Self::on_host(self.client.clone(), self.bytes)?;
            self.read(0, fresh.as_mut_slice().expect("it is on the host"))?;
            drop(std::mem::replace(self, fresh));
        }
        Ok(())
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.load(Relaxed)
    }
}
