//! `doctor`: looking at this machine and at the target, and trying each transport. Each finding is one line.

mod command;
mod machine;
mod round_trip;
mod verdict;

pub use command::{DoctorArguments, run};
