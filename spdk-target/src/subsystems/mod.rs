//! Our subsystems. Each runs one *front end*: the Gusli server, the S3 gateway or the metrics listeners.
//!
//! From the ground up:
//! 1. `workers` has the executors that the front ends share.
//! 2. `front_end` says what a front end is, and guards each one's state. `calls` runs RPC methods on that state.
//! 3. `gusli`, `s3` and `metrics` are the front ends, and `life_cycle` starts and stops one as SPDK asks.
//! 4. `registry` tells SPDK of them all.

mod calls;
mod front_end;
mod gusli;
mod life_cycle;
mod metrics;
mod registry;
mod s3;
mod workers;

pub use calls::is_stopping;
pub use life_cycle::{Target, shut_down};
pub use registry::register;
pub use s3::{restore_options, restore_users};
pub use workers::{call_on_main_worker, has_main_worker};
