//! DLPack, in both directions: with a version, and in the older form without one.
#![expect(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::extent::Extent;

pub const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;
const UNSIGNED: u8 = 1;
const MAJOR_VERSION: u32 = 1;
const IS_READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

/// A tensor together with the way to let go of it.
trait Managed: Sized {
    const NAME: &'static CStr;
    /// What a consumer calls the capsule, so that it no longer owns the tensor.
    const USED_NAME: &'static CStr;

    fn new(tensor: Tensor, deleter: unsafe extern "C" fn(*mut Self)) -> Self;
    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)>;
}

impl Managed for Unversioned {
    const NAME: &'static CStr = c"dltensor";
    const USED_NAME: &'static CStr = c"used_dltensor";

    fn new(tensor: Tensor, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self {
            tensor,
            context: std::ptr::null_mut(),
            deleter: Some(deleter),
        }
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

impl Managed for Versioned {
    const NAME: &'static CStr = c"dltensor_versioned";
    const USED_NAME: &'static CStr = c"used_dltensor_versioned";

    fn new(tensor: Tensor, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self {
            major: MAJOR_VERSION,
            minor: 0,
            context: std::ptr::null_mut(),
            deleter: Some(deleter),
            flags: 0,
            tensor,
        }
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }
}

/// Owns a producer's tensor.
struct Taken<M: Managed>(NonNull<M>);

impl<M: Managed> Taken<M> {
    fn from(capsule: &Bound<'_, PyCapsule>) -> PyResult<Self> {
        let managed = capsule.pointer_checked(Some(M::NAME))?.cast();
        // SAFETY: it is a capsule, and the name lives for ever.
        unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED_NAME.as_ptr()) };
        Ok(Self(managed))
    }

    fn get(&self) -> &M {
        // SAFETY: a capsule of this name holds this type, which stays valid until its deleter has run.
        unsafe { self.0.as_ref() }
    }
}

impl<M: Managed> Drop for Taken<M> {
    fn drop(&mut self) {
        if let Some(deleter) = self.get().deleter() {
            // SAFETY: this value owns the tensor, and does not use it again.
            unsafe { deleter(self.0.as_ptr()) };
        }
    }
}

enum Form {
    Unversioned(Taken<Unversioned>),
    Versioned(Taken<Versioned>),
}

pub struct ImportedTensor(Form);

impl ImportedTensor {
    pub fn take(capsule: &Bound<'_, PyCapsule>) -> PyResult<Self> {
        if !capsule.is_valid_checked(Some(Versioned::NAME)) {
            return Ok(Self(Form::Unversioned(Taken::from(capsule)?)));
        }
        let taken = Taken::<Versioned>::from(capsule)?;
        if taken.get().major != MAJOR_VERSION {
            return Err(PyBufferError::new_err("the tensor is of an unknown version of DLPack"));
        }
        Ok(Self(Form::Versioned(taken)))
    }

    /// Whether writes to the memory reach the object that was exported.
    pub fn is_writable(&self) -> bool {
        match &self.0 {
            Form::Unversioned(_) => true,
            Form::Versioned(taken) => taken.get().flags & (IS_READ_ONLY | IS_COPY) == 0,
        }
    }

    pub fn extent(&self) -> PyResult<Extent> {
        let tensor = match &self.0 {
            Form::Unversioned(taken) => &taken.get().tensor,
            Form::Versioned(taken) => &taken.get().tensor,
        };
        let gpu = match tensor.device_type {
            CPU | CUDA_HOST => None,
            CUDA | CUDA_MANAGED => Some(tensor.device_id.try_into()?),
            _ => {
                return Err(PyValueError::new_err(
                    "the tensor is neither on the host nor on a CUDA GPU",
                ));
            }
        };
        let element_bits = usize::from(tensor.type_bits) * usize::from(tensor.type_lanes);
        if !element_bits.is_multiple_of(8) {
            return Err(PyValueError::new_err("the tensor's elements are not whole bytes"));
        }
        Ok(Extent {
            gpu,
            start: tensor.data.expose_provenance() + usize::try_from(tensor.byte_offset)?,
            bytes: tensor.contiguous_elements()? * (element_bits / 8),
        })
    }
}

impl Tensor {
    fn contiguous_elements(&self) -> PyResult<usize> {
        let mut elements: i64 = 1;
        let mut is_contiguous = true;
        for dimension in (0..usize::try_from(self.dimensions)?).rev() {
            // SAFETY: the shape has an entry for each dimension.
            let length = unsafe { *self.shape.add(dimension) };
            // SAFETY: so have the strides, unless the tensor has none because it is contiguous.
            let stride = (!self.strides.is_null()).then(|| unsafe { *self.strides.add(dimension) });
            is_contiguous &= length == 1 || stride.is_none_or(|stride| stride == elements);
            elements = elements.saturating_mul(length);
        }
        if !is_contiguous && elements != 0 {
            return Err(PyValueError::new_err("the memory is not contiguous"));
        }
        Ok(elements.try_into()?)
    }
}

/// What a capsule of ours points to.
#[repr(C)]
struct Exported<M> {
    /// It comes first, so a pointer to it is one to the whole.
    managed: M,
    _shape_and_stride: Vec<i64>,
    _owner: Box<dyn Send>,
}

/// # Safety
/// `managed` is that of an [`Exported`] from [`export_as`], and is not used again.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: by this function's contract.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
}

/// # Safety
/// `capsule` is from [`export_as`], and is being destroyed.
unsafe extern "C" fn delete_unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its first name still owns its tensor.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}

fn export_as<M: Managed>(py: Python<'_>, extent: Extent, owner: Box<dyn Send>) -> PyResult<Bound<'_, PyCapsule>> {
    let mut shape_and_stride = vec![extent.bytes.try_into()?, 1];
    let shape = shape_and_stride.as_mut_ptr();
    let tensor = Tensor {
        data: extent.host_start().cast(),
        device_type: CPU,
        device_id: 0,
        dimensions: 1,
        type_code: UNSIGNED,
        type_bits: 8,
        type_lanes: 1,
        shape,
        strides: shape.wrapping_add(1),
        byte_offset: 0,
    };
    let exported = Box::new(Exported {
        managed: M::new(tensor, delete::<M>),
        _shape_and_stride: shape_and_stride,
        _owner: owner,
    });
    let pointer = NonNull::from(Box::leak(exported)).cast();
    // SAFETY: the pointer is to what a capsule of this name holds, and the destructor is the one for it.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, pointer, M::NAME, Some(delete_unless_taken::<M>)) }
}

/// Exports host memory as a vector of bytes.
///
/// # Safety
/// The memory can be read and written for as long as `owner` lives.
pub unsafe fn export(
    py: Python<'_>,
    extent: Extent,
    owner: Box<dyn Send>,
    max_major_version: u32,
) -> PyResult<Bound<'_, PyCapsule>> {
    if max_major_version >= MAJOR_VERSION {
        export_as::<Versioned>(py, extent, owner)
    } else {
        export_as::<Unversioned>(py, extent, owner)
    }
}
