//! A store from `s3_open_store` to its close.
//!
//! The store stays owned throughout (`lifecycle`). Within that time it has one mount after another (`mounted`): after
//! the failure of a device it halts, and is mounted anew when the device works again (`watch`). Each mount runs
//! chores beside requests: `expiry` with its `rule_sweep`, the watch on `fullness`, `unmapping` and, on demand, `scrub`.

mod expiry;
mod fullness;
mod lifecycle;
mod mount_options;
mod mounted;
mod rule_sweep;
mod scrub;
mod status;
mod steady_clock;
mod unmapping;
mod watch;

pub use fullness::Fullness;
pub use lifecycle::{Claim, Host, OpenStore};
pub use mount_options::random_id;
pub use scrub::ScrubStatus;
pub use status::StoreStatus;
