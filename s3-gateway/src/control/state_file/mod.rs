//! The file of `--state`, which keeps what RPCs have done to the options, users, keys and grants.
//!
//! It holds only the entries that they have changed, so the config still decides everything else.
//! `table` has that arithmetic, `entries` turns settings into tables and back, and `storage` has the file itself.

mod entries;
mod file;
mod storage;
mod table;

pub use file::StateFile;
