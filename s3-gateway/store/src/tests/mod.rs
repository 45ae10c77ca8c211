//! What the store promises, one case at a time, on the simulator's devices.

mod caches;
mod capacity;
mod damage;
mod decoders;
mod devices;
mod flushes;
mod forgeries;
mod format_2;
mod objects;
mod reads;
mod rig;
mod threads;
mod uploads;

use kantele_runtime::Device;

use crate::format::{Address, BLOCK_BYTES};
use crate::simulator::data::{self, pattern};
use crate::simulator::disk::{Disk, total};
use crate::simulator::medium::Kind;
use crate::simulator::scheduler::{self, block_on};
use crate::{Description, Error, Mode, OpenError, Store};
use rig::{LOG_BLOCKS, MIB, PLAIN, Rig, copy_of, disk, flip, options, refusal, writes};
