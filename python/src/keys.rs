//! The keys of a batch, copied out of their Python objects.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};

/// Several times what the most keys of the longest kind have.
const TEXT_BYTES_MAX: usize = 64 << 20;

/// All keys in one allocation.
pub struct Keys {
    text: String,
    ends: Vec<usize>,
}

impl FromPyObject<'_, '_> for Keys {
    type Error = PyErr;

    fn extract(keys: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let mut text = String::new();
        let mut ends = Vec::new();
        for key in keys.cast::<PyList>()?.iter() {
            text.push_str(key.cast::<PyString>()?.to_str()?);
            if text.len() > TEXT_BYTES_MAX {
                return Err(PyValueError::new_err("the keys have more than 64 MiB together"));
            }
            ends.push(text.len());
        }
        Ok(Self { text, ends })
    }
}

impl Keys {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.text[start..self.ends[index]]
    }

    pub fn list(&self) -> Vec<&str> {
        (0..self.len()).map(|index| self.get(index)).collect()
    }
}
