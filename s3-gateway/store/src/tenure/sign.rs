//! What a look at the claim's or the heartbeat's block finds.

use std::time::Duration;

use super::timing::{LEASE_MAX, LEASE_MIN};
use crate::format::Mark;

#[derive(Clone, PartialEq, Eq)]
pub enum Sign {
    Blank,
    Mark(Mark),
    /// Garbled by a power cut, or by being read while it was written. The bytes are kept, so that a change shows.
    Garbled(Vec<u8>),
}

impl Sign {
    pub fn decode(block: &[u8]) -> Self {
        if let Some(mark) = Mark::decode(block) {
            Self::Mark(mark)
        } else if block.iter().all(|&byte| byte == 0) {
            Self::Blank
        } else {
            Self::Garbled(block.to_vec())
        }
    }

    /// How long the owner behind this heartbeat may go on after a new claim. `None` if the store has no owner.
    pub fn lease(&self) -> Option<Duration> {
        match self {
            Self::Blank => None,
            Self::Mark(mark) if mark.lease_ms == 0 => None,
            Self::Mark(mark) => Some(Duration::from_millis(mark.lease_ms.into()).min(LEASE_MAX)),
            Self::Garbled(_) => Some(LEASE_MIN),
        }
    }

    /// Who wrote this sign, for a message.
    pub fn owner(&self) -> String {
        match self {
            Self::Mark(mark) => format!("{:?}", mark.owner.to_string()),
            Self::Blank | Self::Garbled(_) => "an unknown owner".into(),
        }
    }
}
