//! What sysfs says about a NIC: the rate of its link, and where in the machine it is.

use std::fs::read_to_string;
use std::path::Path;

use kantele_verbs::Device;

/// For a port that does not say.
const GIGABITS_ASSUMED: f64 = 100.0;

fn attribute(device: &Device, name: &str) -> Option<String> {
    let text = read_to_string(format!("/sys/class/infiniband/{}/{name}", device.name)).ok()?;
    Some(text.trim().into())
}

pub fn link_bytes_per_second(device: &Device) -> f64 {
    // As in "400 Gb/sec (4X NDR)".
    let rate = attribute(device, &format!("ports/{}/rate", device.port));
    let gigabits = rate.and_then(|text| text.split(' ').next()?.parse().ok());
    gigabits.unwrap_or(GIGABITS_ASSUMED) * 1e9 / 8.0
}

/// The NUMA node that a NIC is attached to.
pub struct NumaNode {
    pub number: u32,
    /// As a list of ranges.
    pub cores: String,
}

impl NumaNode {
    /// `None` where the machine has one node, for which the kernel gives -1, and for a software device.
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
