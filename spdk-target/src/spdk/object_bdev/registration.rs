//! Making and deleting an object bdev, and the callbacks through which the shim reaches its state.
#![expect(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use futures_channel::oneshot;
use s3_gateway::PinnedObject;
use serde_json::{Value, json};
use spdk_sys as sys;

use super::read;
use super::state::{BdevState, ChannelState};
use crate::spdk::bdev::{Bdev, ForeignMemory};
use crate::spdk::thread::AppThread;
use crate::spdk::{json, text};

const BLOCK_BYTES: u32 = 4096;

static CALLBACKS: sys::kantele_bdev_callbacks = sys::kantele_bdev_callbacks {
    open_channel: Some(open_channel),
    close_channel: Some(free::<ChannelState>),
    read: Some(read::start),
    describe: Some(describe),
    destroyed: Some(free::<BdevState>),
};

unsafe extern "C" fn open_channel(context: *mut c_void) -> *mut c_void {
    // SAFETY: this is an SPDK thread, and the bdev's state lives until `destroyed`, which comes after every channel.
    match unsafe { ChannelState::open(&*context.cast::<BdevState>()) } {
        Ok(channel) => Box::into_raw(Box::new(channel)).cast(),
        Err(_) => null_mut(),
    }
}

unsafe extern "C" fn free<T>(boxed: *mut c_void) {
    // SAFETY: the shim gives back the state of each channel and each bdev once, when nothing uses it any more.
    drop(unsafe { Box::from_raw(boxed.cast::<T>()) });
}

unsafe extern "C" fn describe(context: *mut c_void, writer: *mut sys::spdk_json_write_ctx) {
    // SAFETY: the bdev's state lives until `destroyed`.
    let bdev = unsafe { &*context.cast::<BdevState>() };
    // SAFETY: the shim has written a name, so the writer expects a value.
    unsafe { json::write(writer, &bdev.description) };
}

/// Adds the module of object bdevs to SPDK. Call this before the application starts.
pub fn register_module() {
    // SAFETY: no other thread is running yet.
    unsafe { sys::kantele_object_module_add() };
}

/// Which memory of a client the reads from an object may be given.
fn foreign_memory(object: &PinnedObject<Bdev>, verifies: bool) -> ForeignMemory {
    // Such reads are always copied by the processor.
    if verifies {
        return ForeignMemory::Any;
    }
    let of_devices = object.devices.iter().map(|device| device.as_open().foreign_memory);
    of_devices.reduce(ForeignMemory::and).unwrap_or(ForeignMemory::Any)
}

/// The right to delete an object bdev.
#[must_use = "only `delete` removes the bdev"]
pub struct ObjectBdev {
    name: String,
    /// Its sender is dropped when SPDK has destroyed the bdev.
    destroyed: oneshot::Receiver<()>,
    /// Keeps this value on the application thread.
    _app: AppThread,
}

impl ObjectBdev {
    /// Presents an object as a bdev. `description` is a JSON object, which `bdev_get_bdevs` shows.
    pub fn create(
        app: AppThread,
        name: &str,
        object: Arc<PinnedObject<Bdev>>,
        verifies: bool,
        mut description: Value,
    ) -> io::Result<Self> {
        // There is one block more, since the stock Gusli client refuses a device's last block.
        let blocks = object.bytes().div_ceil(BLOCK_BYTES.into()) + 1;
        description["size"] = object.bytes().into();
        description[ForeignMemory::FIELD] = json!(foreign_memory(&object, verifies));

        let (alive, destroyed) = oneshot::channel();
        let state = Box::into_raw(Box::new(BdevState {
            object,
            verifies,
            description,
            _alive: alive,
        }));
        let c_name = text::to_c(name);
        let callbacks = &raw const CALLBACKS;
        // SAFETY: this is the application thread. The shim copies the name, and owns the state whatever the result.
        let result =
            unsafe { sys::kantele_object_register(c_name.as_ptr(), BLOCK_BYTES, blocks, callbacks, state.cast()) };
        if result != 0 {
            return Err(io::Error::from_raw_os_error(-result));
        }
        Ok(Self {
            name: name.into(),
            destroyed,
            _app: app,
        })
    }

    /// Tells the bdev's users to go, and returns when they have gone and the object has been let go.
    pub async fn delete(self) {
        let name = text::to_c(&self.name);
        // SAFETY: this is the application thread, and nothing else unregisters these bdevs.
        unsafe { sys::kantele_object_unregister(name.as_ptr()) };
        let _closed = self.destroyed.await;
    }
}
