//! Gusli's config text: `version=1`, and then a line `ID TYPE ACCESS DIRECT ADDRESS COOKIE` for each device.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use crate::Error;

const ID_BYTES_MAX: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    Socket(PathBuf),
    Tcp(IpAddr),
    Udp(IpAddr),
    /// It is created if need be, and grows when written to.
    File(PathBuf),
    BlockDevice(PathBuf),
    /// For an application's tests: every request fails.
    Failing,
    /// For an application's tests: no request completes.
    Stuck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// A local file is locked against other clients. A server never hears of it.
    Exclusive,
}

#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceConfig {
    pub id: String,
    pub location: Location,
    pub access: Access,
    /// A local device bypasses the page cache.
    pub direct: bool,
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
    /// For writing, with no cookie.
    pub fn new(id: impl Into<String>, location: Location) -> Self {
        Self {
            id: id.into(),
            location,
            access: Access::Write,
            direct: false,
            cookie: String::new(),
        }
    }

    /// Every device of a config text. A word that starts with `#` begins a comment.
    pub fn parse(text: &str) -> Result<Vec<Self>, Error> {
        let mut devices: Vec<Self> = Vec::new();
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let fail = |problem| Error::Config {
                line: index + 1,
                problem,
            };
            match line
                .split_whitespace()
                .take_while(|word| !word.starts_with('#'))
                .collect::<Vec<_>>()[..]
            {
                [] | ["version=1"] => {}
                [version] if version.starts_with("version=") => return Err(fail("only version=1 is known".into())),
                [id, ..] if devices.iter().any(|other| other.id == id) => {
                    return Err(fail(format!("the id {id:?} is given twice")));
                }
                ref words => devices.push(Self::from_words(words).map_err(fail)?),
            }
        }
        Ok(devices)
    }

    fn from_words(words: &[&str]) -> Result<Self, String> {
        let &[id, kind, access, direct, address, cookie] = words else {
            return Err(format!(
                "it has {} words, and a device needs ID TYPE ACCESS DIRECT ADDRESS COOKIE",
                words.len()
            ));
        };
        let ip = |text: &str| {
            text.parse()
                .map_err(|_| format!("{address:?} is neither an absolute path nor t or u and an IP address"))
        };
        let location = match (kind, address.split_at_checked(1).unwrap_or_default()) {
            ("N", ("/", _)) => Location::Socket(address.into()),
            ("N", ("t", rest)) => Location::Tcp(ip(rest)?),
            ("N", (first, rest)) => Location::Udp(ip(if first == "u" { rest } else { "" })?),
            ("F", _) => Location::File(address.into()),
            ("K", _) => Location::BlockDevice(address.into()),
            ("x", _) => Location::Failing,
            ("s", _) => Location::Stuck,
            _ => return Err(format!("the type {kind:?} is none of N, F, K, x and s")),
        };
        let access = match access {
            "R" => Access::Read,
            "W" => Access::Write,
            "X" => Access::Exclusive,
            _ => return Err(format!("the access {access:?} is none of R, W and X")),
        };
        let this = Self {
            id: id.into(),
            location,
            access,
            direct: direct.eq_ignore_ascii_case("d"),
            cookie: cookie.into(),
        };
        this.id_problem().map_or(Ok(this), Err)
    }

    /// A longer id would be cut short, and could name another device.
    pub(crate) fn id_problem(&self) -> Option<String> {
        let fits = (1..=ID_BYTES_MAX).contains(&self.id.len());
        (!fits).then(|| format!("the id {:?} must have 1 to {ID_BYTES_MAX} bytes", self.id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_device_parses() {
        let text = "\u{feff}# devices\r\nversion=1\r\n11 N W N /run/g.sock sec # ours\r\n\r\nb N R D t127.0.0.2 c\nc N X N u::1 c\nd F W d a.img c\ne K R N /dev/sdz c";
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
        assert_eq!(
            (devices[0].cookie.as_str(), devices[1].access, devices[1].direct),
            ("sec", Access::Read, true)
        );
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
