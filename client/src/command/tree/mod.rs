//! Going through all files in a folder, or all objects under a prefix.
//!
//! Both come in the order of their names' bytes, a little at a time. So two trees of any size can be compared.

mod entry;
mod files;
mod filter;
mod objects;

pub use entry::{Entry, Found, Stamp};
pub use files::{Links, files};
pub use filter::Filter;
pub use objects::{objects, pages};
