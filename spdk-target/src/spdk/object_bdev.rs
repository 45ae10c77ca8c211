//! An object as a read-only bdev. Any SPDK thread may read from it, so each opens its own channels to the store's bdevs.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use futures_channel::oneshot;
use s3_gateway::PinnedObject;
use serde_json::Value;
use spdk_sys as sys;

use super::foreign_memory::ForeignMemory;
use super::{AppThread, Bdev, c_text, json, object_read};

const BLOCK_BYTES: u32 = 4096;

pub(super) struct Context {
    pub object: Arc<PinnedObject<Bdev>>,
    pub verifies: bool,
    description: Value,
    /// Last, so that the object has been let go when it is dropped.
    _alive: oneshot::Sender<()>,
}

pub(super) struct Channel {
    /// It outlives its channels.
    pub context: *const Context,
    /// In the order of the object's devices.
    pub below: Vec<*mut sys::spdk_io_channel>,
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: this is the thread that got them, and SPDK closes a channel only when it has no I/O.
        self.below
            .iter()
            .filter(|raw| !raw.is_null())
            .for_each(|&raw| unsafe { sys::spdk_put_io_channel(raw) });
    }
}

unsafe extern "C" fn open_channel(context: *mut c_void) -> *mut c_void {
    let context = context.cast_const().cast::<Context>();
    // SAFETY: the context lives until `destroyed`, its descriptors are open, and this is an SPDK thread.
    let below = unsafe {
        (&*context)
            .object
            .devices
            .iter()
            .map(|bdev| sys::spdk_bdev_get_io_channel(bdev.0.descriptor.raw.as_ptr()))
            .collect()
    };
    let channel = Channel { context, below };
    if channel.below.contains(&null_mut()) {
        null_mut()
    } else {
        Box::into_raw(Box::new(channel)).cast()
    }
}

unsafe extern "C" fn free<T>(boxed: *mut c_void) {
    // SAFETY: the shim gives back each channel and each context once, when nothing uses it any more.
    drop(unsafe { Box::from_raw(boxed.cast::<T>()) });
}

unsafe extern "C" fn describe(context: *mut c_void, writer: *mut sys::spdk_json_write_ctx) {
    // SAFETY: the context lives until `destroyed`, and the shim has written a name.
    unsafe { json::write(writer, &(*context.cast::<Context>()).description) };
}

static CALLBACKS: sys::kantele_bdev_callbacks = sys::kantele_bdev_callbacks {
    open_channel: Some(open_channel),
    close_channel: Some(free::<Channel>),
    read: Some(object_read::start),
    describe: Some(describe),
    destroyed: Some(free::<Context>),
};

/// Call this before the application starts.
pub fn register_module() {
    // SAFETY: no other thread is running yet.
    unsafe { sys::kantele_object_module_add() };
}

#[must_use = "only `delete` removes the bdev"]
pub struct ObjectBdev {
    name: String,
    destroyed: oneshot::Receiver<()>,
    _app: AppThread,
}

impl ObjectBdev {
    /// `description` is what `bdev_get_bdevs` shows.
    pub fn create(
        app: AppThread,
        name: &str,
        object: Arc<PinnedObject<Bdev>>,
        verifies: bool,
        mut description: Value,
    ) -> std::io::Result<Self> {
        // One more, since the stock Gusli client refuses a device's last block.
        let blocks = object.bytes().div_ceil(BLOCK_BYTES.into()) + 1;
        let below = object
            .devices
            .iter()
            .filter(|_| !verifies)
            .map(|bdev| bdev.0.foreign_memory);
        description["size"] = object.bytes().into();
        description[ForeignMemory::FIELD] =
            serde_json::json!(below.reduce(ForeignMemory::and).unwrap_or(ForeignMemory::Any));
        let (_alive, destroyed) = oneshot::channel();
        let context = Box::into_raw(Box::new(Context {
            object,
            verifies,
            description,
            _alive,
        }))
        .cast();
        // SAFETY: this is the application thread. The shim copies the name, and owns the context whatever the result.
        match unsafe {
            sys::kantele_object_register(
                c_text(name).as_ptr(),
                BLOCK_BYTES,
                blocks,
                &raw const CALLBACKS,
                context,
            )
        } {
            0 => Ok(Self {
                name: name.into(),
                destroyed,
                _app: app,
            }),
            number => Err(std::io::Error::from_raw_os_error(-number)),
        }
    }

    /// Tells its users to go, and returns when they have.
    pub async fn delete(self) {
        // SAFETY: this is the application thread, and nothing else unregisters these bdevs.
        unsafe { sys::kantele_object_unregister(c_text(&self.name).as_ptr()) };
        let _ = self.destroyed.await;
    }
}
