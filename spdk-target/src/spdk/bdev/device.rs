//! An open bdev, as the Gusli server and the store see it.
#![expect(unsafe_code)]

use std::sync::Arc;

use kantele_runtime::{Device, DeviceInfo, Fencing, IoError, Memory, OutOfMemory, Reach, Region, Reserve};

use super::channel::BdevChannel;
use super::descriptor::Descriptor;
use super::facts::{Facts, Leg};
use super::open::{OpenBdev, OpenError, Purpose};
use super::{describe, dma, reservation};
use crate::spdk::thread::AppThread;

/// A handle that any thread may hold. The bdev is closed when its last handle and channel have been dropped.
#[derive(Clone)]
pub struct Bdev(Arc<OpenBdev>);

fn opening_thread() -> AppThread {
    AppThread::of_main_worker().expect("only the thread that opened a device asks for this")
}

impl Bdev {
    /// Opens a bdev. When someone deletes it, `on_removed` is called, and the deletion waits for the close.
    pub fn open(
        app: AppThread,
        name: &str,
        purpose: Purpose,
        on_removed: impl FnOnce() + 'static,
    ) -> Result<Self, OpenError> {
        let open = OpenBdev::open(app, name, purpose, on_removed)?;
        Ok(Self(Arc::new(open)))
    }

    /// Whether a bdev has this name or alias.
    pub fn exists(app: AppThread, name: &str) -> bool {
        describe::exists(app, name)
    }

    /// Whether this process has any bdev open, or is about to close one.
    pub fn any_open(app: AppThread) -> bool {
        Descriptor::any_open(app)
    }

    /// Whether this bdev presents an object of the store.
    pub fn is_object(&self, app: AppThread) -> bool {
        self.0.facts(app).is_object()
    }

    /// Whether a thread's first channel has to connect to another machine.
    pub fn is_over_fabrics(&self, app: AppThread) -> bool {
        self.0.facts(app).layers().any(Facts::is_over_fabrics)
    }

    /// Whether this bdev is being deleted.
    pub fn is_removed(&self) -> bool {
        self.0.descriptor.is_removed()
    }

    #[inline]
    pub(in crate::spdk) fn as_open(&self) -> &OpenBdev {
        &self.0
    }

    /// Opens a leg of this mirror for reading, with the mirror's own offsets and size.
    fn open_leg(&self, app: AppThread, leg: &Leg<'_>) -> Result<Self, IoError> {
        let mut open = OpenBdev::open(app, leg.name, Purpose::Read, || {}).map_err(|error| match error {
            OpenError::Stalled(_) => IoError::TimedOut,
            _ => IoError::Gone,
        })?;
        open.start = leg.start;
        open.info.blocks = self.info().bytes() / u64::from(open.info.block_bytes);
        Ok(Self(Arc::new(open)))
    }
}

impl Device for Bdev {
    type Channel = BdevChannel;

    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn channel(&self) -> Result<BdevChannel, IoError> {
        if self.is_removed() {
            return Err(IoError::Gone);
        }
        BdevChannel::new(self.0.clone())
    }

    fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
        dma::allocate(bytes)
    }

    unsafe fn reach(&self, memory: Memory, cannot_shrink: bool) -> Reach {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.foreign_memory.reach(memory, cannot_shrink) }
    }

    fn is_shared(&self) -> bool {
        self.0.is_shared
    }

    async fn reserve(&self, step: Reserve, key: u64) -> Result<Fencing, IoError> {
        reservation::take_step(opening_thread(), &self.0, step, key).await
    }

    fn legs(&self) -> Result<Vec<Self>, IoError> {
        let app = opening_thread();
        let facts = self.0.facts(app);
        facts.legs().iter().map(|leg| self.open_leg(app, leg)).collect()
    }

    fn forgetful_mirror(&self) -> Option<&str> {
        self.0.forgetful_mirror.as_deref()
    }

    fn is_stalled(&self) -> bool {
        self.0.vitals.is_stalled()
    }

    fn degraded_mirror(&self) -> Option<String> {
        let facts = self.0.facts(opening_thread());
        facts.degraded_mirror().map(String::from)
    }
}
