//! The functions of `include/kantele_gusli.h`, which gives their contracts.
#![expect(unsafe_code)]

use std::cell::{RefCell, UnsafeCell};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use crate::buffer::Region;
use crate::{Background, Buffer, Completion, Device, DeviceConfig, DeviceInfo, Error, Options, Request, Segment};

const DONE: u32 = 0;
const ABANDONED: u32 = 1;
const RELEASED: u32 = 2;
const NO_WAIT: u32 = 1;
const NO_FAST_PATHS: u32 = 2;

type Callback = unsafe extern "C" fn(*const Event);

#[repr(C)]
struct Event {
    context: usize,
    status: i32,
    kind: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct COptions {
    flags: u32,
    open_timeout_ms: u32,
    reconnect_timeout_ms: u32,
    requests_max: u32,
    bytes_max: u64,
    ranges_max: usize,
    callback: Option<Callback>,
}

#[repr(C)]
struct CRange {
    memory: usize,
    bytes: usize,
    offset: u64,
}

#[repr(C)]
struct CRequest {
    operation: u32,
    timeout_ms: u32,
    ranges: *const CRange,
    range_count: usize,
    context: usize,
}

enum Mode {
    Polled(Box<UnsafeCell<Device>>),
    Callback(Background, Callback),
}

struct CDevice {
    info: DeviceInfo,
    mode: Mode,
}

/// By address.
static ALLOCATIONS: RwLock<BTreeMap<usize, Arc<Region>>> = RwLock::new(BTreeMap::new());

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

fn status(result: Result<(), Error>) -> c_int {
    let Err(error) = result else { return 0 };
    LAST_ERROR.set(CString::new(error.to_string().replace('\0', "")).expect("it has no NUL left"));
    -match error {
        Error::Config { .. } | Error::BadRange => libc::EINVAL,
        Error::System { cause, .. } => cause.raw_os_error().unwrap_or(libc::EIO),
        Error::Refused => libc::ECONNREFUSED,
        Error::Disconnected | Error::DeviceChanged => libc::ENOTCONN,
        Error::BufferRefused | Error::NotPermitted => libc::EPERM,
        Error::Unsupported(_) => libc::ENOTSUP,
        Error::DeviceFault => libc::EIO,
        Error::Throttled => libc::EAGAIN,
        Error::TimedOut => libc::ETIMEDOUT,
        Error::Cancelled => libc::ECANCELED,
    }
}

fn invalid(problem: &str) -> Error {
    Error::System {
        action: problem.into(),
        cause: std::io::Error::from_raw_os_error(libc::EINVAL),
    }
}

fn context(tag: u64) -> usize {
    tag.try_into().expect("it was a pointer")
}

fn completed(Completion { tag, result, request }: Completion) -> Event {
    Event {
        context: context(tag),
        status: status(result),
        kind: if request.is_some() { DONE } else { ABANDONED },
    }
}

fn released(request: Request) -> Event {
    Event {
        context: context(request.tag),
        status: 0,
        kind: RELEASED,
    }
}

fn milliseconds(count: u32) -> Option<Duration> {
    (count > 0).then(|| Duration::from_millis(count.into()))
}

fn open(config: &str, id: &str, given: COptions) -> Result<CDevice, Error> {
    let config = DeviceConfig::parse(config)?.into_iter().find(|device| device.id == id);
    let defaults = Options::default();
    let options = Options {
        open_timeout: milliseconds(given.open_timeout_ms).unwrap_or(defaults.open_timeout),
        reconnect_timeout: milliseconds(given.reconnect_timeout_ms).unwrap_or(defaults.reconnect_timeout),
        requests_max: if given.requests_max == 0 {
            defaults.requests_max
        } else {
            given.requests_max as usize
        },
        bytes_max: if given.bytes_max == 0 {
            defaults.bytes_max
        } else {
            given.bytes_max
        },
        ranges_max: if given.ranges_max == 0 {
            defaults.ranges_max
        } else {
            given.ranges_max
        },
        waits_for_room: given.flags & NO_WAIT == 0,
        fast_paths: given.flags & NO_FAST_PATHS == 0,
        ..defaults
    };
    let device = Device::open(
        &config.ok_or_else(|| invalid(&format!("find the id {id:?} in the config")))?,
        &options,
    )?;
    let info = device.info().clone();
    let Some(callback) = given.callback else {
        return Ok(CDevice {
            info,
            mode: Mode::Polled(Box::new(device.into())),
        });
    };
    // SAFETY: the application's callback takes a pointer to an event, on any thread.
    let background = Background::new(device, move |request| unsafe { callback(&released(request)) })?;
    Ok(CDevice {
        info,
        mode: Mode::Callback(background, callback),
    })
}

/// # Safety
/// The ranges are valid, and the application leaves their memory alone until it is handed back.
unsafe fn convert(given: &CRequest) -> Result<Request, Error> {
    let ranges = if given.range_count == 0 {
        &[]
    } else {
        // SAFETY: the caller vouches for the list.
        unsafe { std::slice::from_raw_parts(given.ranges, given.range_count) }
    };
    let allocations = ALLOCATIONS.read().unwrap();
    let segment = |range: &CRange| {
        let (start, region) = allocations.range(..=range.memory).next_back()?;
        region
            .memory
            .bytes()
            .checked_sub(range.memory - start)
            .filter(|left| range.bytes <= *left)?;
        // SAFETY: the library passes the bytes on, and never dereferences a request's buffer.
        let buffer = unsafe { Buffer::borrow(region.clone(), range.memory - start, range.bytes) };
        Some(Segment {
            offset: range.offset,
            buffer,
        })
    };
    let segments = || {
        ranges
            .iter()
            .map(segment)
            .collect::<Option<Vec<_>>>()
            .ok_or_else(|| invalid("use memory that is not from kantele_alloc"))
    };
    let mut request = match (given.operation, ranges) {
        (0, _) => Request::read_scattered(segments()?),
        (1, _) => Request::write_gathered(segments()?),
        (2, _) => Request::flush(),
        (3, [range]) => Request::unmap(range.offset, range.bytes as u64),
        _ => return Err(invalid("run an unknown operation, or an unmap that has not one range")),
    };
    (request.tag, request.timeout) = (given.context as u64, milliseconds(given.timeout_ms));
    Ok(request)
}

#[unsafe(no_mangle)]
extern "C" fn kantele_last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|text| text.as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kantele_open(
    config: *const c_char,
    id: *const c_char,
    options: Option<&COptions>,
    device: *mut *mut CDevice,
) -> c_int {
    if config.is_null() || id.is_null() || device.is_null() {
        return status(Err(invalid("open a device with a NULL argument")));
    }
    // SAFETY: both are C strings.
    let [config, id] = [config, id].map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    // SAFETY: the application has room for the pointer.
    status(
        open(&config, &id, options.copied().unwrap_or_default())
            .map(|opened| unsafe { device.write(Box::into_raw(Box::new(opened))) }),
    )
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
    let mut start = std::ptr::null_mut();
    status(
        Region::new(bytes, device.is_none_or(|device| device.info.is_stock)).map(|region| {
            start = region.memory.span(0, bytes);
            ALLOCATIONS.write().unwrap().insert(start.addr(), region);
        }),
    );
    start.cast()
}

#[unsafe(no_mangle)]
extern "C" fn kantele_free(memory: *mut c_void) {
    let region = ALLOCATIONS.write().unwrap().remove(&memory.addr());
    drop(region);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kantele_submit(device: &CDevice, request: &CRequest) -> c_int {
    // SAFETY: the header's contract: the request is valid, and one thread at a time uses a polled device.
    status(unsafe {
        convert(request).and_then(|request| match &device.mode {
            Mode::Polled(device) => Ok((*device.get()).submit(request)?),
            &Mode::Callback(ref device, callback) => {
                Ok(device.submit(request, move |completion| callback(&completed(completion)))?)
            }
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kantele_run(device: &CDevice, request: &CRequest) -> c_int {
    // SAFETY: as in `kantele_submit`.
    let completion = unsafe {
        convert(request).map(|request| match &device.mode {
            Mode::Polled(device) => (*device.get()).run(request),
            Mode::Callback(device, _) => device.run(request),
        })
    };
    match completion.map(completed) {
        Ok(Event { kind: DONE, status, .. }) => status,
        Ok(_) => -libc::EINPROGRESS,
        Err(error) => status(Err(error)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kantele_poll(device: &CDevice, events: *mut Event, count: usize, timeout_ms: c_int) -> c_int {
    let Mode::Polled(device) = &device.mode else {
        return status(Err(Error::Unsupported("a device with a callback is not polled")));
    };
    // SAFETY: as in `kantele_submit`.
    let device = unsafe { &mut *device.get() };
    let deadline = u64::try_from(timeout_ms)
        .ok()
        .map(|count| Instant::now() + Duration::from_millis(count));
    device.drive(deadline, None, |requests| {
        !requests.completed.is_empty() || !requests.reclaimed.is_empty() || requests.throttle.requests == 0
    });
    let requests = &mut device.requests;
    let ready = std::iter::from_fn(|| {
        requests
            .completed
            .pop_front()
            .map(completed)
            .or_else(|| requests.reclaimed.pop_front().map(released))
    });
    // SAFETY: the application has room for `count` events.
    let filled = ready
        .take(count.min(c_int::MAX as usize))
        .enumerate()
        .map(|(index, event)| unsafe { events.add(index).write(event) });
    filled.count().try_into().expect("it is capped")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kantele_cancel(device: &CDevice, context: usize) {
    match &device.mode {
        // SAFETY: as in `kantele_submit`.
        Mode::Polled(device) => drop(unsafe { (*device.get()).cancel(context as u64) }),
        Mode::Callback(device, _) => device.cancel(context as u64),
    }
}
