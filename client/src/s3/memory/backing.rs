//! The three kinds of memory, and access to their bytes.
//!
//! Invariants:
//! - The first `bytes` of the memory are initialised, and stay mapped or allocated for as long as the value lives.
//! - Every slice that is handed out has been checked to lie inside them.
#![expect(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use kantele_shm::SealedMemory;

use super::guarded_copy::guarded_copy;
use super::pages::Pages;
use super::shared_file::SharedFile;
use crate::s3::error::Error;
use crate::s3::gpu::GpuMemory;

pub enum MemoryKind {
    /// Host memory that the client has allocated.
    Own(SealedMemory),
    /// Host memory of the caller's.
    Adopted {
        /// The address of the first byte, with exposed provenance.
        start: usize,
        /// The file that the memory shows, if it is known. Only with one can the memory be shared with a target.
        file: Option<SharedFile>,
    },
    /// GPU memory, the client's or the caller's.
    Gpu(GpuMemory),
}

/// The bytes behind a `Memory`. This type does not know who may use which range: its callers vouch for that.
pub struct Backing {
    kind: MemoryKind,
    bytes: usize,
    /// Present exactly if the memory has a file.
    pages: Option<Pages>,
}

impl Backing {
    pub fn allocate(bytes: usize) -> Result<Self, Error> {
        let memory = SealedMemory::new(bytes).map_err(Error::system("allocate memory"))?;
        // SAFETY: the mapping lives as long as this value.
        let pages = Some(unsafe { Pages::new(memory.start(), bytes) });
        let kind = MemoryKind::Own(memory);
        Ok(Self { kind, bytes, pages })
    }

    /// # Safety
    /// The span is initialised and writable for as long as the result lives, and is used only through the result. It
    /// shows the file, if there is one.
    pub unsafe fn adopt(start: *mut u8, bytes: usize, file: Option<SharedFile>) -> Self {
        // SAFETY: the caller's promise is the same.
        let pages = file.as_ref().map(|_| unsafe { Pages::new(start, bytes) });
        let start = start.expose_provenance();
        let kind = MemoryKind::Adopted { start, file };
        Self { kind, bytes, pages }
    }

    /// The first `bytes` of some GPU memory.
    pub fn on_gpu(memory: GpuMemory, bytes: usize) -> Self {
        let kind = MemoryKind::Gpu(memory);
        Self {
            kind,
            bytes,
            pages: None,
        }
    }

    /// The file that the memory shows, and where in it the memory starts.
    pub fn file(&self) -> Option<(BorrowedFd<'_>, u64)> {
        match &self.kind {
            MemoryKind::Own(memory) => Some((memory.as_fd(), 0)),
            MemoryKind::Adopted { file: Some(file), .. } => Some((file.descriptor(), file.offset)),
            MemoryKind::Adopted { file: None, .. } | MemoryKind::Gpu(_) => None,
        }
    }

    /// Whether the memory is a pool whose owner can take its pages away.
    pub fn can_shrink(&self) -> bool {
        matches!(&self.kind, MemoryKind::Adopted { file: Some(file), .. } if file.can_shrink)
    }

    pub fn pages(&self) -> Option<&Pages> {
        self.pages.as_ref()
    }

    pub fn kind(&self) -> &MemoryKind {
        &self.kind
    }

    pub fn len(&self) -> usize {
        self.bytes
    }

    pub fn gpu(&self) -> Option<&GpuMemory> {
        match &self.kind {
            MemoryKind::Gpu(memory) => Some(memory),
            MemoryKind::Own(_) | MemoryKind::Adopted { .. } => None,
        }
    }

    /// The first byte of host memory, or `None` for GPU memory.
    pub fn host_start(&self) -> Option<*mut u8> {
        match &self.kind {
            MemoryKind::Own(memory) => Some(memory.start()),
            MemoryKind::Adopted { start, .. } => Some(std::ptr::with_exposed_provenance_mut(*start)),
            MemoryKind::Gpu(_) => None,
        }
    }

    /// The address by which a NIC knows the first byte: a host address, or a device pointer.
    pub fn address(&self) -> u64 {
        match &self.kind {
            MemoryKind::Own(memory) => memory.start().addr() as u64,
            MemoryKind::Adopted { start, .. } => *start as u64,
            MemoryKind::Gpu(memory) => memory.address(),
        }
    }

    /// The first byte of a range of host memory, or `None` for GPU memory.
    fn host_start_of(&self, range: &Range<usize>) -> Option<*mut u8> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        Some(self.host_start()?.wrapping_add(range.start))
    }

    /// A range of host memory, or `None` for GPU memory.
    ///
    /// # Safety
    /// Nothing writes to the range while the result lives.
    pub unsafe fn slice(&self, range: &Range<usize>) -> Option<&[u8]> {
        let start = self.host_start_of(range)?;
        // SAFETY: the range is inside the mapping, and the caller vouches that it does not change.
        Some(unsafe { std::slice::from_raw_parts(start, range.len()) })
    }

    /// A range of host memory, or `None` for GPU memory.
    ///
    /// # Safety
    /// Nothing else uses the range while the result lives.
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn slice_mut(&self, range: &Range<usize>) -> Option<&mut [u8]> {
        let start = self.host_start_of(range)?;
        // SAFETY: the range is inside the mapping, and the caller has it alone.
        Some(unsafe { std::slice::from_raw_parts_mut(start, range.len()) })
    }

    /// Copies out of memory of any kind.
    ///
    /// # Safety
    /// Nothing writes to the bytes that are copied meanwhile.
    pub unsafe fn read(&self, offset: usize, target: &mut [u8]) -> Result<(), Error> {
        let range = self.range_at(offset, target.len())?;
        if let Some(gpu) = self.gpu() {
            return gpu.read(offset, target);
        }
        if let Some(source) = self.host_start_of(&range).filter(|_| self.can_shrink()) {
            // SAFETY: the range is inside the mapping, and the target is borrowed exclusively.
            return unsafe { guarded_copy(source, target.as_mut_ptr(), target.len()) };
        }
        // SAFETY: the caller's promise is the same.
        let source = unsafe { self.slice(&range) };
        target.copy_from_slice(source.expect("it is on the host"));
        Ok(())
    }

    /// Copies into memory of any kind.
    ///
    /// # Safety
    /// Nothing else uses the bytes that are overwritten meanwhile.
    pub unsafe fn write(&self, offset: usize, source: &[u8]) -> Result<(), Error> {
        let range = self.range_at(offset, source.len())?;
        if let Some(gpu) = self.gpu() {
            return gpu.write(offset, source);
        }
        if let Some(target) = self.host_start_of(&range).filter(|_| self.can_shrink()) {
            // SAFETY: the range is inside the mapping, and the caller has it alone.
            return unsafe { guarded_copy(source.as_ptr(), target, source.len()) };
        }
        // SAFETY: the caller's promise is the same.
        let target = unsafe { self.slice_mut(&range) };
        target.expect("it is on the host").copy_from_slice(source);
        Ok(())
    }

    fn range_at(&self, offset: usize, bytes: usize) -> Result<Range<usize>, Error> {
        match offset.checked_add(bytes) {
            Some(end) if end <= self.bytes => Ok(offset..end),
            _ => Err(Error::BadRange),
        }
    }
}
