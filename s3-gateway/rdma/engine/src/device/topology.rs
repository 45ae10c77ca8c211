//! What sysfs says about a NIC: the rate of its link, and where in the machine it is.

use std::fs::read_to_string;
use std::path::Path;

use kantele_verbs::Device;

/// The rate of a port that does not tell its own.
const GIGABITS_ASSUMED: f64 = 100.0;

fn attribute(device: &Device, name: &str) -> Option<String> {
    let text = read_to_string(format!("/sys/class/infiniband/{}/{name}", device.name)).ok()?;
    Some(text.trim().into())
}

fn link_gigabits(device: &Device) -> Option<f64> {
    // As in "400 Gb/sec (4X NDR)".
    let rate = attribute(device, &format!("ports/{}/rate", device.port))?;
    rate.split(' ').next()?.parse().ok()
}

pub fn link_bytes_per_second(device: &Device) -> f64 {
    link_gigabits(device).unwrap_or(GIGABITS_ASSUMED) * 1e9 / 8.0
}

/// The NUMA node that a NIC is attached to.
pub struct NumaNode {
    pub number: u32,
    /// The node's cores, as a list of ranges.
    pub cores: String,
}

impl NumaNode {
    /// A NIC's node. A software device has none, and neither has a NIC in a machine of one node: the kernel gives -1.
    pub fn of(device: &Device) -> Option<Self> {
        let number = attribute(device, "device/numa_node")?.parse().ok()?;
        Some(Self {
            number,
            cores: attribute(device, "device/local_cpulist").unwrap_or_default(),
        })
    }

    pub fn has_core(&self, core: usize) -> bool {
        Path::new(&format!("/sys/devices/system/cpu/cpu{core}/node{}", self.number)).exists()
    }
}
