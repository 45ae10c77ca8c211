//! Memory that payloads move to and from, and the keys with which a server reaches it.

mod backing;
mod chain;
mod guarded_copy;
mod handle;
mod pages;
mod piece;
mod registration;
mod shared_file;
mod span;

pub use chain::{ChainReader, gather, scatter, take_front, total_bytes};
pub use handle::Memory;
pub use piece::{Piece, PieceMut};
pub use registration::WindowOffer;
pub use shared_file::SharedFile;
pub use span::{Span, SpanMut};
