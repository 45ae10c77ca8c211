//! What committing promises, through the public interface and with the constants that the target has. The tests in
//! `src` use smaller ones, so that the simulator reaches every limit.

mod allocator;
mod disk;
mod growth;
mod lists;
mod memory;
mod rig;
mod slices;
