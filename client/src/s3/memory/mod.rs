//! Memory that payloads move to and from, and the keys with which a server reaches it.

mod backing;
mod handle;
mod own;
mod registration;
mod span;

pub use handle::Memory;
pub use registration::WindowOffer;
pub use span::{Span, SpanMut};
