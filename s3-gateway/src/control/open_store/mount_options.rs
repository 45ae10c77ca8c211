//! From the parameters of `s3_open_store` to the options of a mount.

use kantele_runtime::Device;
use kantele_store::{Mode, Options as MountOptions};

use crate::config::StoreConfig;
use crate::control::error::Error;
use crate::control::memory;
use crate::state::GatewayState;

/// The limit on the RAM of the store's index: the one that the config gives, or the default for this process now.
pub fn index_limit_bytes<D: Device>(config: &StoreConfig, state: &GatewayState<D>) -> Result<u64, Error> {
    match config.index_memory_mib {
        Some(0) => Err(Error::BadOption("index_memory_mib must be at least 1")),
        Some(mib) => Ok(u64::from(mib) << 20),
        None => {
            let options = &state.settings().options;
            let workers = state.workers.len();
            Ok(memory::default_index_bytes(memory::usable_bytes(), options, workers))
        }
    }
}

/// The options of the store's first mount. It refuses parameters that contradict each other.
pub fn for_open(config: &StoreConfig, index_limit_bytes: u64) -> Result<MountOptions, Error> {
    with_mode(config, mode_of(config)?, index_limit_bytes)
}

/// The options of a mount after the failure of a device.
pub fn for_remount(config: &StoreConfig, index_limit_bytes: u64) -> Result<MountOptions, Error> {
    let mut options = with_mode(config, Mode::Existing, index_limit_bytes)?;
    // The store served reads before this mount, so it should also do so if its devices still take no writes.
    options.may_open_halted = true;
    Ok(options)
}

fn with_mode(config: &StoreConfig, mode: Mode, index_limit_bytes: u64) -> Result<MountOptions, Error> {
    let mut options = MountOptions::new(mode, random_id()?);
    if let Some(max_objects) = config.max_objects {
        options.entries_max = max_objects;
    }
    options.index_memory_bytes_max = index_limit_bytes;
    options.allows_forgetful_mirror = config.allow_unsafe_mirror;
    Ok(options)
}

fn mode_of(config: &StoreConfig) -> Result<Mode, Error> {
    let refuse = |rule| Err(Error::BadOption(rule));
    if config.salvage && config.create_if_blank {
        return refuse("salvage writes nothing, so it cannot go with create_if_blank");
    }
    if config.salvage && config.takeover {
        return refuse("salvage writes nothing, so it cannot go with takeover");
    }
    if config.salvage {
        Ok(Mode::Salvage)
    } else if config.create_if_blank {
        Ok(Mode::CreateIfBlank)
    } else {
        Ok(Mode::Existing)
    }
}

/// An id for a new store, or for one process's claim on a store.
pub fn random_id() -> Result<[u8; 16], Error> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).map_err(Error::Random)?;
    Ok(id)
}
