//! CUDA's driver, and the primary context of each GPU.
//!
//! Invariants:
//! - No call of the driver is made before [`gpu_count`] has found its library, since cudarc would panic.
//! - A thread leaves each of the client's calls with the CUDA context that it came with.
#![expect(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, DriverError, result, sys};

use crate::s3::error::Error;

/// The contexts by the id of their GPU. They are kept for good, since dropping one also changes the thread's context.
static CONTEXTS: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());

pub fn cuda_failed(cause: DriverError) -> Error {
    Error::Gpu(format!("CUDA failed: {cause}"))
}

fn gpu_count() -> Result<usize, Error> {
    // SAFETY: loading NVIDIA's driver library has no preconditions.
    let has_driver = unsafe { sys::is_culib_present() };
    if !has_driver {
        let message = "no GPU can be used: CUDA's driver library (libcuda.so) is not installed";
        return Err(Error::Gpu(message.into()));
    }
    let count = CudaContext::device_count().map_err(cuda_failed)?;
    Ok(usize::try_from(count).unwrap_or(0))
}

/// Gives the thread its own CUDA context back when dropped, which cudarc does not.
pub struct ContextGuard {
    /// Null if the thread had no context.
    previous: sys::CUcontext,
}

impl ContextGuard {
    fn remember_current() -> Result<Self, Error> {
        let current = result::ctx::get_current().map_err(cuda_failed)?;
        Ok(Self {
            previous: current.unwrap_or(std::ptr::null_mut()),
        })
    }

    /// Makes `context` the thread's context until the guard is dropped.
    pub fn enter(context: &CudaContext) -> Result<Self, Error> {
        let guard = Self::remember_current()?;
        context.bind_to_thread().map_err(cuda_failed)?;
        Ok(guard)
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: it was this thread's context a moment ago, or is null for none.
        let _ = unsafe { result::ctx::set_current(self.previous) };
    }
}

/// The primary context of the GPU with this CUDA id.
pub fn primary_context(gpu: usize) -> Result<Arc<CudaContext>, Error> {
    let count = gpu_count()?;
    if gpu >= count {
        return Err(Error::Gpu(format!("there is no GPU {gpu}; this process sees {count}")));
    }
    // Making a context also makes it the thread's.
    let _guard = ContextGuard::remember_current()?;
    let mut contexts = CONTEXTS.lock().unwrap();
    if let Some(context) = contexts.get(&gpu) {
        return Ok(context.clone());
    }
    let context = CudaContext::new(gpu).map_err(cuda_failed)?;
    contexts.insert(gpu, context.clone());
    Ok(context)
}

/// The names of the GPUs that this process sees, in the order of their CUDA ids.
pub fn gpu_names() -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for gpu in 0..gpu_count()? {
        let name = primary_context(gpu)?.name().map_err(cuda_failed)?;
        names.push(name);
    }
    Ok(names)
}
