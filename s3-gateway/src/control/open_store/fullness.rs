//! How near a store is to refusing writes. What caches hold counts as room, since they give it up.

use kantele_store::Status;
use serde::Serialize;

const NEARLY_FULL_PERCENT: u64 = 90;
const FULL_PERCENT: u64 = 99;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fullness {
    #[default]
    Roomy,
    NearlyFull,
    Full,
}

impl Fullness {
    fn of_percent(percent: u64) -> Self {
        match percent {
            FULL_PERCENT.. => Self::Full,
            NEARLY_FULL_PERCENT.. => Self::NearlyFull,
            _ => Self::Roomy,
        }
    }

    /// The fullness of a store's devices or of its index, whichever is fuller, and a line for each that is not roomy.
    pub(super) fn of(status: &Status) -> (Self, Vec<String>) {
        let room_bytes = (status.free_bytes + status.evictable_bytes).min(status.capacity_bytes);
        let used_bytes = status.capacity_bytes - room_bytes;
        let mut of_space = Self::of_percent(100 * used_bytes / status.capacity_bytes.max(1));
        // A store of large objects refuses them before its last percent is used.
        if of_space == Self::NearlyFull && room_bytes < status.refused_bytes {
            of_space = Self::Full;
        }
        let of_index = Self::of_percent(status.index_percent);

        let mut lines = Vec::new();
        if let Some(state) = of_space.words() {
            let (room_mib, capacity_mib) = (room_bytes >> 20, status.capacity_bytes >> 20);
            lines.push(format!(
                "the store is {state}: {room_mib} MiB of {capacity_mib} MiB are left"
            ));
        }
        if let Some(state) = of_index.words() {
            let percent = status.index_percent;
            lines.push(format!(
                "the store's index is {state}: it is at {percent}% of index_memory_mib or of max_objects"
            ));
        }
        (of_space.max(of_index), lines)
    }

    fn words(self) -> Option<&'static str> {
        match self {
            Self::Roomy => None,
            Self::NearlyFull => Some("nearly full"),
            Self::Full => Some("full"),
        }
    }
}

/// Says in the log when a store's fullness changes.
#[derive(Default)]
pub(super) struct FullnessLog {
    logged: Fullness,
    /// For how many looks in a row the store has had more room than was last logged.
    looks_with_more_room: u32,
}

impl FullnessLog {
    /// A store that hovers around a threshold is not logged each time that it crosses it.
    const LOOKS_TO_RECOVER: u32 = 10;

    /// A log for a store whose present fullness has just been logged.
    pub fn from(status: &Status) -> Self {
        Self {
            logged: Fullness::of(status).0,
            ..Self::default()
        }
    }

    pub fn look_at(&mut self, status: &Status) {
        let (fullness, lines) = Fullness::of(status);
        self.looks_with_more_room = if fullness < self.logged {
            self.looks_with_more_room + 1
        } else {
            0
        };
        if fullness <= self.logged && self.looks_with_more_room < Self::LOOKS_TO_RECOVER {
            return;
        }
        self.logged = fullness;
        if lines.is_empty() {
            log::info!("the store has room again");
        }
        for line in lines {
            log::warn!("{line}");
        }
    }
}
