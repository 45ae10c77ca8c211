//! `kantele.Buffer`.
#![expect(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::sync::Arc;

use pyo3::exceptions::{PyBufferError, PyMemoryError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyMemoryView};

use super::dlpack;
use super::storage::Storage;

/// Bytes in host memory, with the buffer protocol and DLPack. A slice of it is a `memoryview`.
#[pyclass(frozen, module = "kantele")]
pub struct Buffer(pub Arc<Storage>);

impl Buffer {
    pub fn allocate(bytes: usize, allocate: fn(usize) -> io::Result<Storage>) -> PyResult<Self> {
        match allocate(bytes) {
            Ok(storage) => Ok(Self(Arc::new(storage))),
            Err(cause) => Err(PyMemoryError::new_err(format!(
                "cannot allocate {bytes} bytes: {cause}"
            ))),
        }
    }
}

#[pyfunction]
pub fn private_buffer(size: usize) -> PyResult<Buffer> {
    Buffer::allocate(size, Storage::private)
}

#[pymethods]
impl Buffer {
    /// # Safety
    /// `view` is the one that Python wants filled.
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        const WRITABLE: c_int = 0;
        let extent = this.get().0.extent;
        let start = extent.host_start().cast();
        // SAFETY: the view gets a reference to this object, which keeps the memory in its place.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, extent.bytes.try_into()?, WRITABLE, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let is_elsewhere = dl_device.is_some_and(|device| device != self.__dlpack_device__());
        if is_elsewhere || copy == Some(true) || stream.is_some_and(|stream| stream != -1) {
            return Err(PyBufferError::new_err("a Buffer is exported only as it is, on the CPU"));
        }
        let (max_major, _) = max_version.unwrap_or_default();
        // SAFETY: the storage owns the memory.
        unsafe { dlpack::export(py, self.0.extent, Box::new(self.0.clone()), max_major) }
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (dlpack::CPU, 0)
    }

    fn __len__(&self) -> usize {
        self.0.extent.bytes
    }

    fn __getitem__<'py>(this: &Bound<'py, Self>, index: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        PyMemoryView::from(this)?.get_item(index)
    }

    fn __setitem__(this: &Bound<'_, Self>, index: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        PyMemoryView::from(this)?.set_item(index, value)
    }

    fn __eq__(this: &Bound<'_, Self>, other: &Bound<'_, PyAny>) -> PyResult<bool> {
        PyMemoryView::from(this)?.eq(other)
    }

    fn __repr__(&self) -> String {
        format!("<kantele.Buffer of {} bytes>", self.0.extent.bytes)
    }
}
