//! From the parameters of `s3_open_store` to the options of a mount.

use kantele_store::{Mode, Options as MountOptions};

use crate::config::StoreConfig;
use crate::control::error::Error;

/// The options of the store's first mount. It refuses parameters that contradict each other.
pub fn for_open(config: &StoreConfig) -> Result<MountOptions, Error> {
    with_mode(config, mode_of(config)?)
}

/// The options of a mount after the failure of a device.
pub fn for_remount(config: &StoreConfig) -> Result<MountOptions, Error> {
    let mut options = with_mode(config, Mode::Existing)?;
    // The store served reads before this mount, so it should also do so if its devices still take no writes.
    options.may_open_halted = true;
    Ok(options)
}

fn with_mode(config: &StoreConfig, mode: Mode) -> Result<MountOptions, Error> {
    let mut options = MountOptions::new(mode, random_id()?);
    if let Some(max_objects) = config.max_objects {
        options.entries_max = max_objects;
    }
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
