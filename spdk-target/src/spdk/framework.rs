//! SPDK's application framework: starting, stopping, and subsystems.

use std::ffi::{CStr, CString, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde_json::Value;
use spdk_sys as sys;

use super::{AppThread, json};

pub trait Application {
    /// After SIGINT or SIGTERM. It must lead to [`AppThread::stop`].
    fn on_shutdown(app: AppThread);
}

pub enum Ending {
    Stopped,
    BadFlags,
    Failed,
}

fn c_path(text: &std::ffi::OsStr) -> CString {
    CString::new(text.as_bytes()).expect("command-line arguments have no NUL")
}

/// Blocks until the application has stopped. A process can do this once.
pub fn run<A: Application>(flags: &[OsString], no_huge: bool, lock_cores: bool) -> Ending {
    unsafe extern "C" fn on_shutdown<A: Application>() {
        // SAFETY: SPDK calls this on the application thread.
        A::on_shutdown(unsafe { AppThread::assume() });
    }
    extern "C" fn on_sigbus_handler_changed() {
        gusli_server::install_sigbus_handler();
    }
    // SPDK and the shim keep pointers to all of this.
    let arguments = std::iter::once(c"kantele".to_owned()).chain(flags.iter().map(|flag| c_path(flag)));
    let argv = arguments
        .map(CString::into_raw)
        .chain([std::ptr::null_mut()])
        .collect::<Vec<_>>()
        .leak();
    let app = Box::leak(Box::new(sys::kantele_app {
        argc: (argv.len() - 1).try_into().expect("the kernel limits the arguments"),
        argv: argv.as_mut_ptr(),
        no_huge,
        lock_cores,
        on_shutdown: Some(on_shutdown::<A>),
        on_sigbus_handler_changed: Some(on_sigbus_handler_changed),
        on_log_line: Some(super::logger::on_line),
    }));
    // SAFETY: everything that it points to lives for ever.
    match unsafe { sys::kantele_app_run(app) } {
        sys::KANTELE_APP_STOPPED => Ending::Stopped,
        sys::KANTELE_APP_BAD_FLAGS => Ending::BadFlags,
        _ => Ending::Failed,
    }
}

impl AppThread {
    /// Stops the RPC server, then the subsystems, then the reactors.
    pub fn stop(self) {
        // SAFETY: the application is running, since this is its thread.
        unsafe { sys::spdk_app_stop(0) };
    }

    /// No reply may be outstanding.
    pub fn move_rpc_server(self, socket: &Path) {
        // SAFETY: this is the application thread, and SPDK copies the path.
        unsafe { sys::kantele_rpc_move(c_path(socket.as_os_str()).as_ptr()) };
    }
}

pub trait Subsystem {
    const NAME: &CStr;

    fn init(app: AppThread, done: InitDone);
    /// Also called if `init` has failed.
    fn fini(app: AppThread, done: FiniDone);
    /// The calls that would recreate it as it is.
    fn config(app: AppThread) -> Value;
}

#[must_use]
pub struct InitDone(AppThread);

#[must_use]
pub struct FiniDone(AppThread);

impl InitDone {
    pub fn report(self, succeeded: bool) {
        // SAFETY: this is the application thread, and SPDK is waiting for this one call.
        unsafe { sys::spdk_subsystem_init_next(if succeeded { 0 } else { -1 }) };
    }
}

impl FiniDone {
    pub fn report(self) {
        // SAFETY: as for `InitDone`.
        unsafe { sys::spdk_subsystem_fini_next() };
    }
}

/// Call this before the application starts.
pub fn order(earlier: &'static CStr, later: &'static CStr) {
    // SAFETY: the names are static, and no other thread is running yet.
    unsafe { sys::kantele_subsystem_order(later.as_ptr(), earlier.as_ptr()) };
}

/// Call this before the application starts.
pub fn register<S: Subsystem>() {
    unsafe extern "C" fn init<S: Subsystem>() {
        // SAFETY: SPDK calls a subsystem on the application thread.
        let app = unsafe { AppThread::assume() };
        S::init(app, InitDone(app));
    }
    unsafe extern "C" fn fini<S: Subsystem>() {
        // SAFETY: as in `init`.
        let app = unsafe { AppThread::assume() };
        S::fini(app, FiniDone(app));
    }
    unsafe extern "C" fn write_config<S: Subsystem>(writer: *mut sys::spdk_json_write_ctx) {
        // SAFETY: as in `init`, and SPDK passes a writer that expects one value.
        unsafe { json::write(writer, &S::config(AppThread::assume())) };
    }
    // SAFETY: the name is static, and no other thread is running yet.
    unsafe {
        sys::kantele_subsystem_add(
            S::NAME.as_ptr(),
            Some(init::<S>),
            Some(fini::<S>),
            Some(write_config::<S>),
        )
    };
}
