//! The bodies of a batch. The request's is a manifest, and the response's has an outcome for each key. If the manifest
//! names no memories, the values follow the one or the other.

mod answer;
mod input;
mod values;

pub use answer::Answer;
pub use input::{BatchBody, Manifest};
pub use values::OutgoingValue;
