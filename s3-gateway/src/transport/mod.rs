//! How a payload travels: in an HTTP body, or through a window of the client's memory.

pub mod body;
pub mod window;
