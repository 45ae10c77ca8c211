//! `cp`, `mv` and `sync`.
//!
//! `command` reads the arguments. A copy with a Gusli `export` or a `pipe` runs by itself. Any other becomes a job, whose
//! tasks come from `single` files, or from the `folders` of a recursive copy or a `sync`.

mod command;
mod export;
mod folders;
mod pipe;
mod places;
mod single;
mod sync;

pub use command::{CopyArguments, TransferArguments, run_copy, run_move};
pub use sync::{SyncArguments, run_sync};
