//! `kantele._native`: the Rust client for the Python package, whose `Client` wraps a [`session::Session`].
//!
//! Invariants:
//! - Every call runs on a thread of the client's, which knows addresses and no Python object. So it never needs the
//!   interpreter, and the caller's wait for it can be interrupted.
//! - The objects that own those addresses are held until that thread is done, whatever becomes of the call's handle.
//! - Native code calls no Python code. That could give up the interpreter's lock, and a daemon thread that wants it back
//!   during the program's exit is ended in a way that aborts in a Rust frame.
//! - A forked child uses nothing that its parent's threads could have locked.

mod call;
mod connection;
mod errors;
mod keys;
mod memory;
mod objects;
mod per_process;
mod session;
mod settings;
mod terms;
mod values;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::errors::take_fallback;
    #[pymodule_export]
    use crate::memory::{Buffer, NeedsExport, has_buffer, private_buffer};
    #[pymodule_export]
    use crate::objects::Upload;
    #[pymodule_export]
    use crate::session::Session;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn import_classes(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::errors::import_classes(module.py()).map(drop)
    }
}
