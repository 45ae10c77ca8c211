//! Methods of ours in SPDK's RPC server.
#![expect(unsafe_code)]

use std::ptr::NonNull;

use serde_json::Value;
use spdk_sys as sys;

use super::thread::AppThread;
use super::{json, text};

/// An RPC method. It is a type, since SPDK gives a handler no argument of its own.
pub trait Method {
    const NAME: &str;

    /// Serves one call. `parameters` is an empty object if there were none.
    fn call(app: AppThread, parameters: Value, reply: Reply);
}

/// Adds a method to the RPC server. Call this before the application starts.
pub fn register<M: Method>() {
    let name = text::to_c(M::NAME);
    // SAFETY: SPDK copies the name, and no other thread is running yet.
    unsafe { sys::spdk_rpc_register_method(name.as_ptr(), Some(on_call::<M>), sys::SPDK_RPC_RUNTIME) };
}

unsafe extern "C" fn on_call<M: Method>(request: *mut sys::spdk_jsonrpc_request, given: *const sys::spdk_json_val) {
    // SAFETY: SPDK runs RPC methods on the application thread.
    let app = unsafe { AppThread::assume() };
    let reply = Reply(NonNull::new(request).expect("SPDK passes a request"));
    let parameters = if given.is_null() {
        Some(Value::Object(serde_json::Map::new()))
    } else {
        json::capture(|writer| {
            // SAFETY: the parameters are valid during this call.
            unsafe { sys::spdk_json_write_val(writer, given) };
        })
    };
    match parameters {
        Some(parameters) => M::call(app, parameters, reply),
        None => reply.send_error("the parameters cannot be read"),
    }
}

/// The duty to answer one call. The answer must be sent before the RPC server stops.
#[must_use]
pub struct Reply(NonNull<sys::spdk_jsonrpc_request>);

impl Reply {
    pub fn send_result(self, result: &Value) {
        let request = self.0.as_ptr();
        // SAFETY: the request is answered once, on the thread that it came on.
        let writer = unsafe { sys::spdk_jsonrpc_begin_result(request) };
        // A notification has no writer.
        if writer.is_null() {
            return;
        }
        // SAFETY: the writer is this request's, and expects one value.
        unsafe {
            json::write(writer, result);
            sys::spdk_jsonrpc_end_result(request, writer);
        }
    }

    pub fn send_error(self, message: &str) {
        let code = sys::SPDK_JSONRPC_ERROR_INVALID_PARAMS;
        let message = text::to_c(message);
        // SAFETY: the request is answered once, on the thread that it came on.
        unsafe { sys::spdk_jsonrpc_send_error_response(self.0.as_ptr(), code, message.as_ptr()) };
    }
}
