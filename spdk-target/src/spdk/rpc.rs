//! RPC methods.

use std::ptr::NonNull;

use serde_json::Value;
use spdk_sys as sys;

use super::{AppThread, c_text, json};

pub trait Method {
    const NAME: &str;

    /// `parameters` is an empty object if there were none.
    fn call(app: AppThread, parameters: Value, reply: Reply);
}

/// Call this before the application starts.
pub fn register<M: Method>() {
    unsafe extern "C" fn handle<M: Method>(
        request: *mut sys::spdk_jsonrpc_request,
        parameters: *const sys::spdk_json_val,
    ) {
        let reply = Reply(NonNull::new(request).expect("SPDK passes a request"));
        // SAFETY: the parameters are valid during this call.
        let capture = || json::capture(|writer| _ = unsafe { sys::spdk_json_write_val(writer, parameters) });
        match if parameters.is_null() {
            Some(Value::Object(Default::default()))
        } else {
            capture()
        } {
            // SAFETY: SPDK runs RPC methods on the application thread.
            Some(parameters) => M::call(unsafe { AppThread::assume() }, parameters, reply),
            None => reply.send(Err("the parameters cannot be read".into())),
        }
    }
    // SAFETY: SPDK copies the name, and no other thread is running yet.
    unsafe { sys::spdk_rpc_register_method(c_text(M::NAME).as_ptr(), Some(handle::<M>), sys::SPDK_RPC_RUNTIME) };
}

/// It must be sent before the RPC server stops.
#[must_use]
pub struct Reply(NonNull<sys::spdk_jsonrpc_request>);

impl Reply {
    pub fn send(self, result: Result<Value, String>) {
        let request = self.0.as_ptr();
        // SAFETY: the request is answered once, on the thread that it came on. A notification has no writer.
        unsafe {
            match result {
                Ok(value) => {
                    let writer = sys::spdk_jsonrpc_begin_result(request);
                    if !writer.is_null() {
                        json::write(writer, &value);
                        sys::spdk_jsonrpc_end_result(request, writer);
                    }
                }
                Err(message) => sys::spdk_jsonrpc_send_error_response(
                    request,
                    sys::SPDK_JSONRPC_ERROR_INVALID_PARAMS,
                    c_text(&message).as_ptr(),
                ),
            }
        }
    }
}
