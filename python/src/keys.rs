//! The keys of a batch, copied out of their Python objects.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyString;

/// All keys in one allocation.
pub struct Keys {
    text: String,
    ends: Vec<usize>,
}

impl FromPyObject<'_, '_> for Keys {
    type Error = PyErr;

    fn extract(keys: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if keys.is_instance_of::<PyString>() {
            return Err(PyTypeError::new_err(
                "keys must be a list of strings, and is one string",
            ));
        }
        let mut text = String::new();
        let mut ends = Vec::new();
        for key in keys.try_iter()? {
            text.push_str(key?.cast::<PyString>()?.to_str()?);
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
