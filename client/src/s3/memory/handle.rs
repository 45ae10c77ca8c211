//! [`Memory`], by which a caller holds host or GPU memory.
//!
//! Invariants:
//! - The registration and the pin are dropped before the backing, and the backing is never replaced without them.
//! - A server writes to the memory only during a call that borrows it exclusively. If the server cannot be made to
//!   confirm that, the call ends by moving the memory to new pages, or where it cannot do that, waits for the server.
#![expect(unsafe_code)]

use std::borrow::Cow;
use std::sync::Arc;

use kantele_shm::protocol::Version;

use super::backing::{Backing, MemoryKind};
use super::registration::Registration;
use super::shared_file::SharedFile;
use crate::s3::error::Error;
use crate::s3::gpu::{GpuMemory, HostPin};
use crate::s3::transport::{PayloadRoute, ServerLink};

/// Host or GPU memory of one [`Client`](crate::s3::Client). It is registered when first used, which is slow: keep it.
pub struct Memory {
    // Fields are dropped in this order.
    pub(super) registration: Registration,
    /// For staging memory: what lets a GPU copy straight to and from it.
    gpu_pin: Option<HostPin>,
    pub(super) backing: Backing,
    pub(super) link: Arc<ServerLink>,
    /// Whether the memory serves too few calls to be worth registering.
    is_passing: bool,
}

impl Memory {
    fn new(link: &Arc<ServerLink>, backing: Backing) -> Self {
        Self {
            registration: Registration::default(),
            gpu_pin: None,
            backing,
            link: link.clone(),
            is_passing: false,
        }
    }

    pub(in crate::s3) fn allocate(link: &Arc<ServerLink>, bytes: usize) -> Result<Self, Error> {
        Ok(Self::new(link, Backing::allocate(bytes)?))
    }

    pub(in crate::s3) fn on_gpu(link: &Arc<ServerLink>, memory: GpuMemory, bytes: usize) -> Self {
        Self::new(link, Backing::on_gpu(memory, bytes))
    }

    /// # Safety
    /// The span is initialised and writable for as long as the result lives, and is used as the result's borrows allow.
    /// It shows the file, if there is one.
    pub(in crate::s3) unsafe fn adopt(
        link: &Arc<ServerLink>,
        start: *mut u8,
        bytes: usize,
        file: Option<SharedFile>,
    ) -> Self {
        // SAFETY: the caller's promise is the same.
        Self::new(link, unsafe { Backing::adopt(start, bytes, file) })
    }

    /// Has payloads pass through staging memory, where this memory would be registered. That is faster for memory that
    /// serves one call. Host memory that only puts use then need not be writable.
    pub fn without_registration(mut self) -> Self {
        self.is_passing = true;
        self
    }

    /// The size of the memory, in bytes.
    pub fn len(&self) -> usize {
        self.backing.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes of host memory, or `None` for GPU memory.
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: the memory is written to only under an exclusive borrow.
        unsafe { self.backing.slice(&(0..self.len())) }
    }

    /// The bytes of host memory, or `None` for GPU memory.
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: the borrow is exclusive.
        unsafe { self.backing.slice_mut(&(0..self.len())) }
    }

    /// The device pointer of GPU memory, or `None` for host memory.
    pub fn gpu_address(&self) -> Option<u64> {
        self.backing.gpu().map(GpuMemory::address)
    }

    /// Copies out of host or GPU memory.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the memory is written to only under an exclusive borrow.
        unsafe { self.backing.read(offset, target) }
    }

    /// Copies into host or GPU memory.
    pub fn write(&mut self, offset: usize, source: &[u8]) -> Result<(), Error> {
        // SAFETY: the borrow is exclusive.
        unsafe { self.backing.write(offset, source) }
    }

    /// Whether payloads go straight to and from this memory. Otherwise they pass through host memory of the client's.
    pub fn is_direct(&self) -> bool {
        self.obstacle(&self.link).is_none()
    }

    /// Why this memory is not [direct](Self::is_direct). To find out, GPU memory is registered if it is not yet.
    pub fn staging_reason(&self) -> Option<String> {
        self.obstacle(&self.link).map(Cow::into_owned)
    }

    pub(super) fn obstacle(&self, link: &ServerLink) -> Option<Cow<'static, str>> {
        let reason = match (&link.route, self.backing.kind()) {
            (PayloadRoute::Http { .. }, MemoryKind::Gpu(_)) => "HTTP cannot reach GPU memory",
            (PayloadRoute::Http { .. }, _) if self.backing.can_shrink() => "the pool's file can shrink",
            (PayloadRoute::Http { .. }, _) => return None,
            _ if self.is_passing => "the memory has not been registered",
            (PayloadRoute::Rdma(_), MemoryKind::Gpu(_)) => return self.registration_failure(link).map(Cow::Owned),
            (PayloadRoute::Shm { .. }, MemoryKind::Gpu(_)) => "GPU memory cannot be shared with the server",
            (PayloadRoute::Shm { .. }, MemoryKind::Adopted { file: None, .. }) => {
                "adopted memory cannot be shared with the server"
            }
            (
                PayloadRoute::Shm {
                    version: Version::Sealed,
                    ..
                },
                MemoryKind::Adopted { .. },
            ) => "this release of the target takes no pools",
            _ => return None,
        };
        Some(reason.into())
    }

    fn registration_failure(&self, link: &ServerLink) -> Option<String> {
        // SAFETY: the backing is this registration's, and is dropped after it.
        match unsafe { self.registration.register(link, &self.backing) } {
            Ok(()) => None,
            Err(cause) => Some(cause.to_string()),
        }
    }

    /// Refuses memory of another client, whose keys are for another route, and a pool that is not whole.
    pub(in crate::s3) fn check_usable_with(&self, link: &ServerLink) -> Result<(), Error> {
        if !self.link.is_of_same_client(link) {
            return Err(Error::Config("the memory is another client's".into()));
        }
        self.check_is_whole()
    }

    /// Fails if the memory is a pool whose file has shrunk.
    pub(in crate::s3) fn check_is_whole(&self) -> Result<(), Error> {
        match self.backing.kind() {
            MemoryKind::Adopted { file: Some(file), .. } => file.check_holds(self.len()),
            _ => Ok(()),
        }
    }

    /// Waits for the work that is queued on the default stream of this memory's GPU. Host memory has none.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.backing.gpu().map_or(Ok(()), GpuMemory::synchronize)
    }

    /// Lets a GPU copy straight to and from this host memory, if CUDA allows that.
    pub(in crate::s3) fn pin_for(&mut self, gpu: &GpuMemory) {
        if self.gpu_pin.is_none()
            && let Some(start) = self.backing.host_start()
        {
            // SAFETY: the pin is dropped before the backing.
            self.gpu_pin = unsafe { gpu.pin_host_memory(start, self.len()) };
        }
    }

    /// Whether a stalled server may still write to the memory.
    pub(in crate::s3) fn is_in_doubt(&self) -> bool {
        self.registration.is_in_doubt()
    }

    /// Moves the bytes to new pages, if a stalled server may still write to the present ones.
    pub(in crate::s3) fn leave_doubtful_pages(&mut self) -> Result<(), Error> {
        if !self.is_in_doubt() {
            return Ok(());
        }
        // Only the client's own memory is ever left in doubt.
        assert!(matches!(self.backing.kind(), MemoryKind::Own(_)));
        let mut fresh = Self::allocate(&self.link, self.len())?;
        self.read(0, fresh.as_mut_slice().expect("it is on the host"))?;
        *self = fresh;
        Ok(())
    }
}
