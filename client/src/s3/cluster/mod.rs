//! Taking each call to the target that owns its keys.
//!
//! A client learns from any answer that its endpoint is in a cluster. From then on it keeps a `directory` of the targets
//! and of each bucket's `placement`, and its `calls` go by that, those about many keys after their `splitting`. All of it
//! is only a short cut: any target takes any request, so what is out of date costs a hop, and never a wrong answer.

mod calls;
mod directory;
mod placement;
mod splitting;

pub use directory::Directory;
