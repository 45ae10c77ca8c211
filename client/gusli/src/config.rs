//! Gusli's config text: `version=1`, and then a line `ID TYPE ACCESS DIRECT ADDRESS COOKIE` for each device.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use crate::error::Error;

/// The size of the hello's field for a device's id.
const ID_BYTES_MAX: usize = 16;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// Where a device is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// A server's Unix socket.
    Socket(PathBuf),
    /// A server's TCP address, on loopback.
    Tcp(IpAddr),
    /// A server's UDP address, on loopback.
    Udp(IpAddr),
    /// A local file. It is created if need be, and grows when written to.
    File(PathBuf),
    /// A block device of the kernel.
    BlockDevice(PathBuf),
    /// For an application's tests: every request fails.
    Failing,
    /// For an application's tests: no request completes.
    Stuck,
}

impl Location {
    /// Reads the words TYPE and ADDRESS of a config line.
    fn parse(kind: &str, address: &str) -> Result<Self, String> {
        match kind {
            "N" => Self::of_server(address)
                .ok_or_else(|| format!("{address:?} is neither an absolute path nor t or u and an IP address")),
            "F" => Ok(Self::File(address.into())),
            "K" => Ok(Self::BlockDevice(address.into())),
            "x" => Ok(Self::Failing),
            "s" => Ok(Self::Stuck),
            _ => Err(format!("the type {kind:?} is none of N, F, K, x and s")),
        }
    }

    fn of_server(address: &str) -> Option<Self> {
        match address.split_at_checked(1)? {
            ("/", _) => Some(Self::Socket(address.into())),
            ("t", ip) => Some(Self::Tcp(ip.parse().ok()?)),
            ("u", ip) => Some(Self::Udp(ip.parse().ok()?)),
            _ => None,
        }
    }
}

/// What the client may do with a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// Writing, with a local file locked against other clients. A server never hears of the lock.
    Exclusive,
}

/// One line of a config text. It prints without its cookie.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceConfig {
    /// The device's name in the config, and the id of a server's export. It has 1 to 16 bytes.
    pub id: String,
    pub location: Location,
    pub access: Access,
    /// Whether a local device bypasses the page cache.
    pub direct: bool,
    /// What a server's export asks for. Only its first 8 bytes travel.
    pub cookie: String,
}

impl fmt::Debug for DeviceConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("DeviceConfig")
            .field("id", &self.id)
            .field("location", &self.location)
            .finish_non_exhaustive()
    }
}

impl DeviceConfig {
    /// The config of a device that is opened for writing, with no cookie.
    pub fn new(id: impl Into<String>, location: Location) -> Self {
        Self {
            id: id.into(),
            location,
            access: Access::Write,
            direct: false,
            cookie: String::new(),
        }
    }

    /// Reads every device of a config text. A word that starts with `#` begins a comment.
    pub fn parse(text: &str) -> Result<Vec<Self>, Error> {
        let mut devices = Vec::new();
        for (index, line) in text.trim_start_matches(BYTE_ORDER_MARK).lines().enumerate() {
            let device = Self::from_line(line, &devices).map_err(|problem| Error::Config {
                line: index + 1,
                problem,
            })?;
            devices.extend(device);
        }
        Ok(devices)
    }

    /// Reads one line, which may have no device. An error says what is wrong with the line.
    fn from_line(line: &str, earlier: &[Self]) -> Result<Option<Self>, String> {
        let words: Vec<&str> = line
            .split_whitespace()
            .take_while(|word| !word.starts_with('#'))
            .collect();
        match words[..] {
            [] | ["version=1"] => Ok(None),
            [version] if version.starts_with("version=") => Err("only version=1 is known".into()),
            [id, ..] if earlier.iter().any(|other| other.id == id) => Err(format!("the id {id:?} is given twice")),
            _ => Ok(Some(Self::from_words(&words)?)),
        }
    }

    fn from_words(words: &[&str]) -> Result<Self, String> {
        let &[id, kind, access, direct, address, cookie] = words else {
            return Err(format!(
                "it has {} words, and a device needs ID TYPE ACCESS DIRECT ADDRESS COOKIE",
                words.len()
            ));
        };
        let location = Location::parse(kind, address)?;
        let access = match access {
            "R" => Access::Read,
            "W" => Access::Write,
            "X" => Access::Exclusive,
            _ => return Err(format!("the access {access:?} is none of R, W and X")),
        };
        let config = Self {
            id: id.into(),
            location,
            access,
            direct: direct.eq_ignore_ascii_case("d"),
            cookie: cookie.into(),
        };
        config.check_id()?;
        Ok(config)
    }

    /// Checks the id's length. An id that is too long would be cut short, and could name another device.
    pub(crate) fn check_id(&self) -> Result<(), String> {
        if !(1..=ID_BYTES_MAX).contains(&self.id.len()) {
            return Err(format!("the id {:?} must have 1 to {ID_BYTES_MAX} bytes", self.id));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_device_parses() {
        let text = concat!(
            "\u{feff}# devices\r\n",
            "version=1\r\n",
            "11 N W N /run/g.sock sec # ours\r\n",
            "\r\n",
            "b N R D t127.0.0.2 c\n",
            "c N X N u::1 c\n",
            "d F W d a.img c\n",
            "e K R N /dev/sdz c",
        );
        let devices = DeviceConfig::parse(text).unwrap();
        let locations = [
            Location::Socket("/run/g.sock".into()),
            Location::Tcp([127, 0, 0, 2].into()),
            Location::Udp("::1".parse().unwrap()),
            Location::File("a.img".into()),
            Location::BlockDevice("/dev/sdz".into()),
        ];
        assert_eq!(
            devices.iter().map(|device| device.location.clone()).collect::<Vec<_>>(),
            locations
        );
        assert_eq!(devices[0].cookie, "sec");
        assert_eq!(devices[1].access, Access::Read);
        assert!(devices[1].direct);
        assert!(!format!("{devices:?}").contains("sec"));
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        let cases = [
            ("version=2", "version=1"),
            ("1 N W N /a", "5 words"),
            ("1 Q W N /a c", "type"),
            ("1 N w N /a c", "access"),
            ("1 N W N é c", "absolute path"),
            ("12345678901234567 N W N /a c", "1 to 16"),
            ("0 N W N /a c", "twice"),
        ];
        for (line, expected) in cases {
            let message = DeviceConfig::parse(&format!("0 x W N - c\n{line}"))
                .unwrap_err()
                .to_string();
            assert!(message.starts_with("line 2") && message.contains(expected), "{message}");
        }
    }
}
