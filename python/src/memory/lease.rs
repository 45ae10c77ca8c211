//! Borrowing the memory of a Python object, by the buffer protocol or by DLPack.
//!
//! Invariants:
//! - A lease's extent stays allocated for as long as the lease lives, and holds no pointers to Python objects.
//! - A lease is dropped only on a thread that is attached to the interpreter.
#![expect(unsafe_code)]

use std::ffi::{CStr, c_char};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::dlpack::ImportedTensor;
use super::extent::Extent;

pyo3::create_exception!(
    kantele._native,
    NeedsExport,
    PyTypeError,
    "Some memory is neither a buffer nor a DLPack capsule. `_tensors.py` makes it one."
);

const C_ORDER: c_char = c_char::from_ne_bytes(*b"C");

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// An export by the buffer protocol. It is boxed, since it may point into itself.
struct View(Box<ffi::Py_buffer>);

enum Export {
    View { _view: View },
    Tensor { _tensor: ImportedTensor },
}

pub struct Lease {
    pub extent: Extent,
    _export: Export,
}

// SAFETY: the exports are touched only when they are made and dropped, under the interpreter's lock.
unsafe impl Send for Lease {}
// SAFETY: as above.
unsafe impl Sync for Lease {}

#[pyfunction]
pub fn has_buffer(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive, and this thread is attached.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) == 1 }
}

impl View {
    fn with_flags(object: &Bound<'_, PyAny>, flags: i32) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, this thread is attached, and the call fills the view.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *view, flags) } != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        Ok(Self(view))
    }

    /// Exports plain bytes.
    fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (view, has_objects) = match Self::with_flags(object, ffi::PyBUF_RECORDS_RO) {
            Ok(view) => {
                let has_objects = view.has_objects();
                (view, has_objects)
            }
            // NumPy has no format for types such as bfloat16.
            Err(_) if object.hasattr("dtype")? => {
                let view = Self::with_flags(object, ffi::PyBUF_STRIDED_RO)?;
                (view, object.getattr("dtype")?.getattr("hasobject")?.is_truthy()?)
            }
            Err(error) => return Err(error),
        };
        if has_objects {
            return Err(PyTypeError::new_err("the memory holds Python objects, and not bytes"));
        }
        // SAFETY: the view has been filled.
        if unsafe { ffi::PyBuffer_IsContiguous(&raw const *view.0, C_ORDER) } == 0 {
            return Err(PyValueError::new_err("the memory is not contiguous"));
        }
        Ok(view)
    }

    fn has_objects(&self) -> bool {
        if self.0.format.is_null() {
            return false;
        }
        // SAFETY: a format is a C string that lives as long as its view.
        let format = unsafe { CStr::from_ptr(self.0.format) }.to_bytes();
        // The names of a record's fields stand between colons.
        let mut types = format.split(|&byte| byte == b':').step_by(2);
        types.any(|codes| codes.contains(&b'O'))
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view has been filled, and this thread is attached.
        unsafe { ffi::PyBuffer_Release(&raw mut *self.0) };
    }
}

impl Lease {
    pub fn of(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        let (lease, is_writable) = if has_buffer(object) {
            Self::by_buffer(object)?
        } else if let Ok(capsule) = object.cast() {
            Self::by_dlpack(capsule)?
        } else {
            return Err(NeedsExport::new_err("the pieces of a value must not be lists"));
        };
        if access == Access::Write && !is_writable {
            return Err(PyTypeError::new_err("the memory is read-only"));
        }
        Ok(lease)
    }

    fn by_buffer(object: &Bound<'_, PyAny>) -> PyResult<(Self, bool)> {
        let view = View::of(object)?;
        let is_writable = view.0.readonly == 0;
        let lease = Self {
            extent: Extent::on_host(view.0.buf.cast(), view.0.len.try_into()?),
            _export: Export::View { _view: view },
        };
        Ok((lease, is_writable))
    }

    fn by_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<(Self, bool)> {
        let tensor = ImportedTensor::take(capsule)?;
        let is_writable = tensor.is_writable();
        let lease = Self {
            extent: tensor.extent()?,
            _export: Export::Tensor { _tensor: tensor },
        };
        Ok((lease, is_writable))
    }
}
