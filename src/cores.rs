//! Sets of cores, as SPDK's flags and the kernel spell them.

use std::collections::BTreeSet;

/// Cores are numbered below this.
const CORES_MAX: u32 = 1024;

/// At least one core, in ascending order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cores(Vec<u32>);

impl Cores {
    /// Reads a hexadecimal mask such as `0x3`, or a list such as `[0-1,4]`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let cores = match list {
            Some(list) => Self::from_list(list),
            None => Self::from_mask(text),
        };
        cores.ok_or_else(|| "give at least one core, as 0x3 or [0-1,4]".into())
    }

    /// Like [`Cores::parse`], but refuses a core that this machine does not have.
    pub fn parse_online(text: &str) -> Result<Self, String> {
        let wanted = Self::parse(text)?;
        if let Some(online) = Self::online()
            && let Some(core) = wanted.0.iter().find(|core| !online.0.contains(core))
        {
            return Err(format!("this machine has no core {core}"));
        }
        Ok(wanted)
    }

    /// The first core that this process may use. In a container that is often not core 0.
    pub fn first_allowed() -> Self {
        let first = match Self::allowed() {
            Some(allowed) => allowed.0[0],
            None => 0,
        };
        Self(vec![first])
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn into_vec(self) -> Vec<u32> {
        self.0
    }

    /// The cores as a list that every SPDK takes, such as `[0,1,4]`.
    pub fn to_list(&self) -> String {
        let numbers: Vec<String> = self.0.iter().map(u32::to_string).collect();
        format!("[{}]", numbers.join(","))
    }

    fn online() -> Option<Self> {
        let list = std::fs::read_to_string("/sys/devices/system/cpu/online").ok()?;
        Self::from_list(&list)
    }

    fn allowed() -> Option<Self> {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let list = status
            .lines()
            .find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
        Self::from_list(list)
    }

    /// Reads numbers and ranges between commas, such as `0-1,4`.
    fn from_list(list: &str) -> Option<Self> {
        let mut cores = BTreeSet::new();
        for item in list.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let first: u32 = first.trim().parse().ok()?;
            let last: u32 = last.trim().parse().ok()?;
            if last >= CORES_MAX {
                return None;
            }
            cores.extend(first..=last);
        }
        Self::from_set(cores)
    }

    /// Reads hexadecimal digits, in which the lowest bit of the last digit is core 0.
    fn from_mask(mask: &str) -> Option<Self> {
        let digits = mask.trim_start_matches("0x").trim_start_matches("0X");
        let mut cores = BTreeSet::new();
        let mut core = 0;
        for digit in digits.chars().rev() {
            let bits = digit.to_digit(16)?;
            for bit in 0..4 {
                if bits & (1 << bit) != 0 && core < CORES_MAX {
                    cores.insert(core);
                }
                core += 1;
            }
        }
        Self::from_set(cores)
    }

    fn from_set(cores: BTreeSet<u32>) -> Option<Self> {
        if cores.is_empty() {
            return None;
        }
        Some(Self(cores.into_iter().collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_a_mask_or_a_list() {
        for text in ["0x13", "13", "[0-1,4]", "[4, 0, 1, 1]"] {
            assert_eq!(Cores::parse(text), Ok(Cores(vec![0, 1, 4])), "{text}");
        }
        for text in ["", "0x0", "0xg", "[]", "[3-1]", "[0-4000000000]", "[1"] {
            assert!(Cores::parse(text).is_err(), "{text}");
        }
    }
}
