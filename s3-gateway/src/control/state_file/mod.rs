//! The file of `--state`, which keeps what RPCs have done to the options, users, keys and grants.
//!
//! It holds only the entries that they have changed, so the config still decides everything else.
//! `file` lays them over the config, and `storage` has the file itself.

mod file;
mod storage;

pub use file::StateFile;
