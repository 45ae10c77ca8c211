//! Data paths that a test polls by hand, turn by turn, over a device that finishes only what the test tells it to.

mod allocations;
mod rig;
mod shares;
