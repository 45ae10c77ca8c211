//! Where the server is.

use std::io;
use std::net::{IpAddr, ToSocketAddrs, UdpSocket};

use http::Uri;

use crate::s3::error::Error;

/// The server's URL, checked to have only a scheme, a host and perhaps a port.
pub struct ServerUrl {
    /// The URL as it was given, with no slash at its end.
    text: String,
    host: String,
    port: u16,
}

/// The IP addresses of the two ends of a connection to the server.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub own: IpAddr,
    pub server: IpAddr,
}

impl Addresses {
    pub fn is_same_machine(self) -> bool {
        self.server.is_loopback() || self.own == self.server
    }
}

impl ServerUrl {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let text = text.trim().trim_end_matches('/');
        Self::parse_trimmed(text)
            .ok_or_else(|| Error::Config("the endpoint must be http://HOST:PORT or https://HOST:PORT".into()))
    }

    fn parse_trimmed(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let default_port = match uri.scheme_str()? {
            "http" => 80,
            "https" => 443,
            _ => return None,
        };
        let has_user = uri.authority()?.as_str().contains('@');
        if has_user || uri.path() != "/" || uri.query().is_some() {
            return None;
        }
        Some(Self {
            text: text.to_owned(),
            // An IPv6 address has brackets in a URL only.
            host: uri.host()?.trim_matches(['[', ']']).to_owned(),
            port: uri.port_u16().unwrap_or(default_port),
        })
    }

    /// The whole URL of a request's path and query.
    pub fn join(&self, target: &str) -> String {
        format!("{}{target}", self.text)
    }

    /// The error for a request that got no whole answer. Two obscure causes are replaced by their cures.
    pub fn unanswered(&self, cause: impl ToString) -> Error {
        let mut cause = cause.to_string();
        if cause.contains("CaUsedAsEndEntity") {
            cause = "its certificate is a CA's; make it with basicConstraints=CA:FALSE".into();
        } else if cause.contains("invalid HTTP version") {
            cause = "it does not speak plain HTTP; try https://".into();
        }
        Error::Unanswered {
            endpoint: self.text.clone(),
            cause,
        }
    }

    /// Resolves the server's name, and asks the kernel which address of this machine leads there.
    pub fn addresses(&self) -> io::Result<Addresses> {
        let mut resolved = (self.host.as_str(), self.port).to_socket_addrs()?;
        let server = resolved.next().ok_or(io::ErrorKind::NotFound)?;
        let any_address = if server.is_ipv4() { "0.0.0.0" } else { "::" };
        let socket = UdpSocket::bind((any_address, 0))?;
        // Connecting a datagram socket sends nothing.
        socket.connect(server)?;
        Ok(Addresses {
            own: socket.local_addr()?.ip(),
            server: server.ip(),
        })
    }
}
