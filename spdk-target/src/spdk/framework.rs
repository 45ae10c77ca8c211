//! SPDK's application framework: starting, stopping, and subsystems.
#![expect(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, OsString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use kantele_runtime::Helper;
use serde_json::Value;
use spdk_sys as sys;

use super::thread::AppThread;
use super::{json, logger};

/// What SPDK tells the program that it runs.
pub trait Application {
    /// Called after SIGINT or SIGTERM. It must lead to [`AppThread::stop`].
    fn on_shutdown(app: AppThread);
}

/// How to start SPDK.
pub struct Options {
    /// Only flags that every version of SPDK knows.
    pub flags: Vec<OsString>,
    pub no_huge: bool,
    /// Whether to keep other SPDK processes off the reactors' cores.
    pub lock_cores: bool,
}

/// Why [`run`] has returned.
pub enum Ending {
    Stopped,
    BadFlags,
    FailedToStart,
}

fn to_c_argument(argument: &OsStr) -> CString {
    CString::new(argument.as_bytes()).expect("command-line arguments have no NUL")
}

unsafe extern "C" fn on_shutdown<A: Application>() {
    // SAFETY: SPDK calls this on the application thread.
    let app = unsafe { AppThread::assume() };
    A::on_shutdown(app);
}

extern "C" fn on_sigbus_handler_changed() {
    gusli_server::install_sigbus_handler();
}

/// Each piece of work gets a thread, since it mostly waits, and holds what the kernel has little of until it has run.
unsafe extern "C" fn run_in_background(
    work: Option<unsafe extern "C" fn(*mut c_void, usize)>,
    start: *mut c_void,
    bytes: usize,
) -> bool {
    let work = work.expect("the shim passes a function");
    let Ok(helper) = Helper::new("background") else {
        return false;
    };
    let address = start.expose_provenance();
    // SAFETY: the shim passes work that any thread may do with these arguments, at any later time.
    helper.detach(move || unsafe { work(std::ptr::with_exposed_provenance_mut(address), bytes) });
    true
}

/// Tells the shim that the config has been applied. From now on it keeps SPDK's slow calls off the reactors.
pub fn note_serving() {
    // SAFETY: it only sets a flag.
    unsafe { sys::kantele_note_serving() };
}

/// Runs SPDK, and blocks until the application has stopped. A process can do this once.
pub fn run<A: Application>(options: &Options) -> Ending {
    // SPDK and the shim keep pointers to all of this, so it is leaked.
    let mut argv = vec![c"kantele".to_owned().into_raw()];
    for flag in &options.flags {
        argv.push(to_c_argument(flag).into_raw());
    }
    let argc = argv.len().try_into().expect("the kernel limits the arguments");
    argv.push(std::ptr::null_mut());
    let app = Box::leak(Box::new(sys::kantele_app {
        argc,
        argv: argv.leak().as_mut_ptr(),
        no_huge: options.no_huge,
        lock_cores: options.lock_cores,
        on_shutdown: Some(on_shutdown::<A>),
        on_sigbus_handler_changed: Some(on_sigbus_handler_changed),
        on_log_line: Some(logger::on_line),
        run_in_background: Some(run_in_background),
    }));
    // SAFETY: everything that it points to lives for ever.
    match unsafe { sys::kantele_app_run(app) } {
        sys::KANTELE_APP_STOPPED => Ending::Stopped,
        sys::KANTELE_APP_BAD_FLAGS => Ending::BadFlags,
        _ => Ending::FailedToStart,
    }
}

impl AppThread {
    /// Stops the RPC server, then the subsystems, then the reactors.
    pub fn stop(self) {
        // SAFETY: the application is running, since this is its thread.
        unsafe { sys::spdk_app_stop(0) };
    }

    /// Moves the RPC server to another socket. No reply may be outstanding, and a failure is only logged.
    pub fn move_rpc_server(self, socket: &Path) {
        let socket = to_c_argument(socket.as_os_str());
        // SAFETY: this is the application thread, and SPDK copies the path.
        unsafe { sys::kantele_rpc_move(socket.as_ptr()) };
    }
}

/// A part of the program that SPDK starts, saves and stops along with its own parts.
pub trait Subsystem {
    const NAME: &CStr;

    /// Starts the subsystem. SPDK starts the next one after the report.
    fn init(app: AppThread, done: InitDone);
    /// Stops the subsystem. It is also called if `init` has failed.
    fn fini(app: AppThread, done: FiniDone);
    /// The list of calls that would recreate the subsystem as it is.
    fn config(app: AppThread) -> Value;
}

/// The duty to tell SPDK how a subsystem's start has ended.
#[must_use]
pub struct InitDone(AppThread);

/// The duty to tell SPDK that a subsystem has stopped.
#[must_use]
pub struct FiniDone(AppThread);

impl InitDone {
    pub fn report_success(self) {
        // SAFETY: this is the application thread, and SPDK is waiting for this one call.
        unsafe { sys::spdk_subsystem_init_next(0) };
    }

    pub fn report_failure(self) {
        // SAFETY: this is the application thread, and SPDK is waiting for this one call.
        unsafe { sys::spdk_subsystem_init_next(-1) };
    }
}

impl FiniDone {
    pub fn report(self) {
        // SAFETY: this is the application thread, and SPDK is waiting for this one call.
        unsafe { sys::spdk_subsystem_fini_next() };
    }
}

/// Has one subsystem start and be saved before another, and stop after it. Call this before the application starts.
pub fn order(earlier: &'static CStr, later: &'static CStr) {
    // SAFETY: the names are static, and no other thread is running yet.
    unsafe { sys::kantele_subsystem_order(later.as_ptr(), earlier.as_ptr()) };
}

/// Adds a subsystem. Call this before the application starts.
pub fn register<S: Subsystem>() {
    let name = S::NAME.as_ptr();
    // SAFETY: the name is static, and no other thread is running yet.
    unsafe { sys::kantele_subsystem_add(name, Some(init::<S>), Some(fini::<S>), Some(write_config::<S>)) };
}

unsafe extern "C" fn init<S: Subsystem>() {
    // SAFETY: SPDK calls a subsystem on the application thread.
    let app = unsafe { AppThread::assume() };
    S::init(app, InitDone(app));
}

unsafe extern "C" fn fini<S: Subsystem>() {
    // SAFETY: SPDK calls a subsystem on the application thread.
    let app = unsafe { AppThread::assume() };
    S::fini(app, FiniDone(app));
}

unsafe extern "C" fn write_config<S: Subsystem>(writer: *mut sys::spdk_json_write_ctx) {
    // SAFETY: SPDK calls a subsystem on the application thread.
    let app = unsafe { AppThread::assume() };
    let config = S::config(app);
    // SAFETY: SPDK passes a writer that expects one value.
    unsafe { json::write(writer, &config) };
}
