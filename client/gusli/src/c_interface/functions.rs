//! The exported functions. The safety contract of each is its comment in the header.
#![expect(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::{Duration, Instant};

use super::allocations::{self, segments_of};
use super::status::{invalid, last_error, report, status_of};
use super::types::{CCallback, CEvent, COptions, CRequest, FLUSH, READ, UNMAP, WRITE, timeout_of};
use crate::background::Background;
use crate::config::DeviceConfig;
use crate::device::Device;
use crate::error::Error;
use crate::info::DeviceInfo;
use crate::region::Backing;
use crate::request::Request;
use crate::request_table::RequestTable;

/// How a device delivers its events.
enum Delivery {
    /// By `kantele_poll`. One thread at a time uses the device, which is what allows it to be changed.
    Polled(Box<UnsafeCell<Device>>),
    /// To a callback, on a thread of the library.
    Callback(Background, CCallback),
}

/// `kantele_device`.
struct CDevice {
    info: DeviceInfo,
    delivery: Delivery,
}

fn deliver(callback: CCallback, event: &CEvent) {
    // SAFETY: the application's callback takes a pointer to an event, on any thread.
    unsafe { callback(event) }
}

fn open(config_text: &str, id: &str, options: COptions) -> Result<CDevice, Error> {
    let configs = DeviceConfig::parse(config_text)?;
    let Some(config) = configs.iter().find(|config| config.id == id) else {
        return Err(invalid(&format!("find the id {id:?} in the config")));
    };
    let device = Device::open(config, &options.to_options())?;
    let info = device.info().clone();
    let delivery = match options.callback {
        None => Delivery::Polled(Box::new(UnsafeCell::new(device))),
        Some(callback) => {
            let on_reclaimed = move |request| deliver(callback, &CEvent::of_reclaimed(request));
            Delivery::Callback(Background::new(device, on_reclaimed)?, callback)
        }
    };
    Ok(CDevice { info, delivery })
}

/// Makes a request of C's description of one.
///
/// # Safety
/// The list of ranges is valid, and the application leaves their memory alone until it is handed back.
unsafe fn request_of(given: &CRequest) -> Result<Request, Error> {
    let ranges = match given.range_count {
        // The pointer may then be NULL.
        0 => &[],
        // SAFETY: the caller vouches for the list.
        count => unsafe { std::slice::from_raw_parts(given.ranges, count) },
    };
    let mut request = match (given.operation, ranges) {
        (READ, _) => Request::read_scattered(segments_of(ranges)?),
        (WRITE, _) => Request::write_gathered(segments_of(ranges)?),
        (FLUSH, _) => Request::flush(),
        (UNMAP, [range]) => Request::unmap(range.offset, range.bytes as u64),
        _ => return Err(invalid("run an unknown operation, or an unmap that has not one range")),
    };
    request.tag = given.context as u64;
    request.timeout = timeout_of(given.timeout_ms);
    Ok(request)
}

/// Takes a polled device's next event. A request's completion comes before its release.
fn next_event(requests: &mut RequestTable) -> Option<CEvent> {
    match requests.completed.pop_front() {
        Some(completion) => Some(CEvent::of_completion(completion)),
        None => requests.reclaimed.pop_front().map(CEvent::of_reclaimed),
    }
}

#[unsafe(no_mangle)]
extern "C" fn kantele_last_error() -> *const c_char {
    last_error()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kantele_open(
    config: *const c_char,
    id: *const c_char,
    options: Option<&COptions>,
    device: *mut *mut CDevice,
) -> c_int {
    if config.is_null() || id.is_null() || device.is_null() {
        return report(&invalid("open a device with a NULL argument"));
    }
    // SAFETY: the config is a C string.
    let config = unsafe { CStr::from_ptr(config) }.to_string_lossy();
    // SAFETY: so is the id.
    let id = unsafe { CStr::from_ptr(id) }.to_string_lossy();
    match open(&config, &id, options.copied().unwrap_or_default()) {
        Ok(opened) => {
            // SAFETY: the application has room for the pointer.
            unsafe { device.write(Box::into_raw(Box::new(opened))) };
            0
        }
        Err(error) => report(&error),
    }
}

#[unsafe(no_mangle)]
extern "C" fn kantele_close(device: Option<Box<CDevice>>) {
    drop(device);
}

#[unsafe(no_mangle)]
extern "C" fn kantele_block_bytes(device: &CDevice) -> u32 {
    device.info.block_bytes
}

#[unsafe(no_mangle)]
extern "C" fn kantele_device_bytes(device: &CDevice) -> u64 {
    device.info.bytes
}

#[unsafe(no_mangle)]
extern "C" fn kantele_alloc(device: Option<&CDevice>, bytes: usize) -> *mut c_void {
    let backing = match device {
        Some(device) => device.info.backing(),
        // Named memory suits every device.
        None => Backing::Named,
    };
    match allocations::allocate(bytes, backing) {
        Ok(start) => start.cast(),
        Err(error) => {
            report(&error);
            std::ptr::null_mut()
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn kantele_free(memory: *mut c_void) {
    allocations::free(memory.addr());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kantele_submit(device: &CDevice, request: &CRequest) -> c_int {
    // SAFETY: the header asks the same of the application.
    let request = match unsafe { request_of(request) } {
        Ok(request) => request,
        Err(error) => return report(&error),
    };
    let submitted = match device.delivery {
        // SAFETY: one thread at a time uses a polled device.
        Delivery::Polled(ref device) => unsafe { &mut *device.get() }.submit(request),
        Delivery::Callback(ref device, callback) => {
            device.submit(request, move |done| deliver(callback, &CEvent::of_completion(done)))
        }
    };
    status_of(submitted.map_err(Error::from))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kantele_run(device: &CDevice, request: &CRequest) -> c_int {
    // SAFETY: the header asks the same of the application.
    let request = match unsafe { request_of(request) } {
        Ok(request) => request,
        Err(error) => return report(&error),
    };
    let completion = match &device.delivery {
        // SAFETY: one thread at a time uses a polled device.
        Delivery::Polled(device) => unsafe { &mut *device.get() }.run(request),
        Delivery::Callback(device, _) => device.run(request),
    };
    CEvent::of_completion(completion).status_of_run()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kantele_poll(device: &CDevice, events: *mut CEvent, count: usize, timeout_ms: c_int) -> c_int {
    let Delivery::Polled(device) = &device.delivery else {
        return report(&Error::Unsupported("a device with a callback is not polled"));
    };
    // SAFETY: one thread at a time uses a polled device.
    let device = unsafe { &mut *device.get() };
    // A negative time-out is none.
    let timeout = u64::try_from(timeout_ms).ok().map(Duration::from_millis);
    let deadline = timeout.map(|timeout| Instant::now() + timeout);
    device.drive(deadline, None, |requests| {
        requests.has_news() || !requests.has_outstanding()
    });

    let room = count.min(c_int::MAX as usize);
    let mut filled = 0;
    while filled < room
        && let Some(event) = next_event(&mut device.requests)
    {
        // SAFETY: the application has room for `count` events.
        unsafe { events.add(filled).write(event) };
        filled += 1;
    }
    filled.try_into().expect("the room was capped")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kantele_cancel(device: &CDevice, context: usize) {
    let tag = context as u64;
    match &device.delivery {
        Delivery::Polled(device) => {
            // SAFETY: one thread at a time uses a polled device.
            unsafe { &mut *device.get() }.cancel(tag);
        }
        Delivery::Callback(device, _) => device.cancel(tag),
    }
}
