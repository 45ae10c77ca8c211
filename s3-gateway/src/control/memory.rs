//! How much memory the process may use, and how much of that the store's index gets by default.

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::config::Options;

const MIB: u64 = 1 << 20;
/// What is set aside for SPDK and the program itself, and what for each S3 core with its I/O buffers. They are what
/// SPDK is given by default without huge pages.
const PROGRAM_BYTES: u64 = 512 * MIB;
const WORKER_BYTES: u64 = 128 * MIB;

/// The memory that the process may use: the machine's RAM, or the limit of the process's cgroup if that is lower.
pub fn usable_bytes() -> u64 {
    cgroup_limit_bytes().unwrap_or_else(|| {
        let machine = rustix::system::sysinfo();
        machine.totalram * u64::from(machine.mem_unit)
    })
}

/// The lowest limit of the process's cgroup and of those above it, if that is below the machine's RAM.
fn cgroup_limit_bytes() -> Option<u64> {
    let own_id = Pid::from_u32(std::process::id());
    let mut system = System::new().ok()?;
    let no_details = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own_id]), false, no_details);
    let limits = system.process(own_id)?.cgroup_limits()?;
    Some(limits.total_memory)
}

/// The limit on the index of a store that is opened without `index_memory_mib`. It is a whole number of MiB.
///
/// It is half of what connections, buffers and the program leave over. The other half is for a checkpoint, which
/// keeps the old version of every entry that changes while the checkpoint is written.
pub fn default_index_bytes(usable_bytes: u64, options: &Options, workers: usize) -> u64 {
    let connection_bytes = u64::from(options.connection_memory_mib) * MIB;
    let set_aside = PROGRAM_BYTES + workers as u64 * WORKER_BYTES + connection_bytes;
    let half_of_the_rest = usable_bytes.saturating_sub(set_aside) / 2;
    // On a small machine nothing is left over on paper, although connections seldom use their budget.
    let floor = usable_bytes / 8;
    half_of_the_rest.max(floor) / MIB * MIB
}

#[cfg(test)]
mod tests {
    use super::*;

    fn default_index_mib(usable_mib: u64, workers: usize) -> u64 {
        default_index_bytes(usable_mib * MIB, &Options::default(), workers) / MIB
    }

    #[test]
    fn the_index_gets_half_of_what_is_left_and_at_least_an_eighth() {
        assert_eq!(default_index_mib(65_536, 4), (65_536 - 2048 - 512 - 4 * 128) / 2);
        assert_eq!(default_index_mib(2048, 1), 256);
    }
}
