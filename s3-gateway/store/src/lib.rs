//! A crash-safe object store on block devices: an extent allocator, a write-ahead log, and an ordered index in memory
//! that is checkpointed. `docs/store-format.md` gives the bytes, and says why each crash point is safe.
//!
//! One thread runs the [`Owner`], which commits. Any thread looks things up in a [`Snapshot`], and moves data through
//! a [`LocalStore`] of its own. Apart from its [`Tenure`], the store knows no clock and no source of randomness, so a
//! seed replays any run.
//!
//! The modules are floors. Each imports only from those that come before it here:
//!
//! | Floor      | Job                                                           |
//! |------------|---------------------------------------------------------------|
//! | `limits`   | What a store holds at most                                    |
//! | `slice`    | Cutting long work into slices                                 |
//! | `memory`   | What an allocation takes in RAM                               |
//! | `format`   | The bytes on disk, as plain data                              |
//! | `error`    | What can go wrong                                             |
//! | `health`   | Whether the store may be written to                           |
//! | `space`    | Free blocks, and the contents that hold the others            |
//! | `disks`    | I/O to the devices, and reading contents                      |
//! | `metadata` | The journal, its spills, the checkpoint, and recovery         |
//! | `index`    | The ordered map of buckets, objects, uploads and parts        |
//! | `commit`   | Changes, quotas, eviction, and the tasks that write metadata  |
//! | `mount`    | Reading a store from its devices, and settling it for writes  |
//! | `tenure`   | Being a store's only owner                                    |
//! | `inspect`  | Printing a store's metadata                                   |
//! | `store`    | The public handles                                            |

mod commit;
mod disks;
mod error;
mod format;
mod health;
mod index;
mod inspect;
pub mod limits;
mod memory;
mod metadata;
mod mount;
#[cfg(test)]
mod simulator;
mod slice;
mod space;
mod store;
mod tenure;
#[cfg(test)]
mod tests;

pub use commit::{Change, Description, Duty, Owner, Precondition};
pub use disks::members::probe;
pub use disks::{Chunk, Reader};
pub use error::{Error, OpenError};
pub use format::{Features, Process, SettingsFields};
pub use health::lease::Lease;
pub use index::{Bucket, CacheCounts, Keep, Object, Part, Settings, Snapshot, TICK_INTERVAL, Upload, Usage};
pub use inspect::{InspectError, inspect};
pub use mount::{Mode, Options, store_id_on};
pub use space::{Content, Location};
pub use store::{Damage, Destination, LocalStore, ScrubReport, Status, Store, Use, Writer};
pub use tenure::{Applicant, Lock, Succession, Tenure};
