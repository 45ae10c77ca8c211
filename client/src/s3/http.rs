//! Signed requests.

use std::io::Read;
use std::net::{IpAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
    sign,
};
use http::{Method, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use ureq::tls::{PemItem, RootCerts, TlsConfig};

use super::{Config, Error};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');
const ATTEMPTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const IDLE_CONNECTIONS_MAX: usize = 1024;
const DOCUMENT_BYTES_MAX: u64 = 1 << 20;

#[derive(Clone)]
pub struct Request {
    method: Method,
    target: String,
    headers: Vec<(&'static str, String)>,
}

impl Request {
    pub fn new(method: Method, bucket: &str, key: &str) -> Self {
        let (bucket, slash) = (
            utf8_percent_encode(bucket, ESCAPED),
            if key.is_empty() { "" } else { "/" },
        );
        let target = format!("/{bucket}{slash}{}", utf8_percent_encode(key, ESCAPED_IN_PATH));
        Self {
            method,
            target,
            headers: Vec::new(),
        }
    }

    pub fn parameter(mut self, name: &str, value: &str) -> Self {
        let separator = if self.target.contains('?') { '&' } else { '?' };
        self.target += &format!("{separator}{name}={}", utf8_percent_encode(value, ESCAPED));
        self
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn optional(self, name: &'static str, value: Option<impl ToString>) -> Self {
        value.into_iter().fold(self, |this, value| this.header(name, value))
    }
}

/// With a status of success.
pub struct Response<'a>(http::Response<ureq::Body>, &'a Http);

#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Failure {
    code: String,
    message: String,
}

impl Response<'_> {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.headers().get(name)?.to_str().ok()
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.header(name)?.parse().ok()
    }

    /// Fills the start of `target`, and returns how much of it.
    pub fn read_into(&mut self, target: &mut [u8]) -> Result<usize, Error> {
        let length = self
            .number("content-length")
            .and_then(|length| usize::try_from(length).ok());
        let target = length.and_then(|length| target.get_mut(..length));
        let target = target.ok_or(Error::Protocol("its body has no length, or is longer than the range"))?;
        let mut body = self.0.body_mut().as_reader();
        // Only a read at the end gives the connection back for reuse.
        body.read_exact(target)
            .and_then(|()| body.read(&mut [0]))
            .map_err(|cause| self.1.unanswered(cause))?;
        Ok(target.len())
    }

    /// CompleteMultipartUpload may report an error under a status of success.
    pub fn document<T: DeserializeOwned>(mut self) -> Result<T, Error> {
        let text = self
            .0
            .body_mut()
            .with_config()
            .limit(DOCUMENT_BYTES_MAX)
            .read_to_string();
        let (text, status) = (text.map_err(|cause| self.1.unanswered(cause))?, self.0.status());
        let Failure { code, message } = quick_xml::de::from_str(&text).unwrap_or_default();
        if !status.is_success() || !code.is_empty() {
            let code = if code.is_empty() {
                status.canonical_reason().unwrap_or_default().into()
            } else {
                code
            };
            return Err(Error::Service {
                status: status.as_u16(),
                code,
                message,
            });
        }
        quick_xml::de::from_str(&text).map_err(|_| Error::Protocol("its XML lacks a field"))
    }
}

pub struct Http {
    agent: ureq::Agent,
    /// With no slash at its end.
    endpoint: String,
    host: (String, u16),
    region: String,
    credentials: aws_credential_types::Credentials,
}

fn trusted(config: &Config) -> Result<RootCerts, Error> {
    let Some(path) = &config.ca_bundle else {
        return Ok(RootCerts::PlatformVerifier);
    };
    let pem =
        std::fs::read(path).map_err(|cause| Error::Config(format!("cannot read the CA bundle {path:?}: {cause}")))?;
    let certificates = ureq::tls::parse_pem(&pem).flatten().filter_map(|item| match item {
        PemItem::Certificate(certificate) => Some(certificate),
        _ => None,
    });
    Ok(RootCerts::new_with_certs(&certificates.collect::<Vec<_>>()))
}

impl Http {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let endpoint = config.endpoint.trim().trim_end_matches('/').to_owned();
        let host = |uri: Uri| {
            let default_port = [("http", 80), ("https", 443)]
                .into_iter()
                .find(|(name, _)| uri.scheme_str() == Some(name))?
                .1;
            let is_bare = uri.path() == "/" && uri.query().is_none() && !uri.authority()?.as_str().contains('@');
            Some((
                uri.host().filter(|_| is_bare)?.trim_matches(['[', ']']).to_owned(),
                uri.port_u16().unwrap_or(default_port),
            ))
        };
        let host = endpoint.parse().ok().and_then(host);
        let host =
            host.ok_or_else(|| Error::Config("the endpoint must be http://HOST:PORT or https://HOST:PORT".into()))?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(trusted(config)?)
            .unversioned_rustls_crypto_provider(provider);
        // No proxy: a token may name only the address that the request comes from.
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(IDLE_CONNECTIONS_MAX)
            .max_idle_connections_per_host(IDLE_CONNECTIONS_MAX)
            .timeout_connect(Some(config.timeout))
            .timeout_per_read(Some(config.timeout))
            .timeout_per_write(Some(config.timeout));
        let Config {
            access_key,
            secret_key,
            session_token,
            region,
            ..
        } = config.clone();
        let credentials =
            aws_credential_types::Credentials::new(access_key, secret_key, session_token, None, "kantele");
        Ok(Self {
            agent: agent.build().new_agent(),
            endpoint,
            host,
            region,
            credentials,
        })
    }

    fn unanswered(&self, cause: impl ToString) -> Error {
        let cause = match cause.to_string() {
            text if text.contains("CaUsedAsEndEntity") => {
                "its certificate is a CA's; make it with basicConstraints=CA:FALSE".into()
            }
            text if text.contains("invalid HTTP version") => "it does not speak plain HTTP; try https://".into(),
            text => text,
        };
        Error::Unanswered {
            endpoint: self.endpoint.clone(),
            cause,
        }
    }

    /// This machine's address towards the server, and the server's.
    pub fn addresses(&self) -> Result<(IpAddr, IpAddr), Error> {
        let find = || {
            let server = self
                .host
                .to_socket_addrs()?
                .next()
                .ok_or(std::io::ErrorKind::NotFound)?;
            // Connecting a datagram socket sends nothing.
            let socket = UdpSocket::bind((if server.is_ipv4() { "0.0.0.0" } else { "::" }, 0))?;
            socket.connect(server)?;
            Ok::<_, std::io::Error>((socket.local_addr()?.ip(), server.ip()))
        };
        find().map_err(|cause| self.unanswered(cause))
    }

    fn signed<'a>(
        &self,
        request: &Request,
        body: &'a [u8],
    ) -> Result<http::Request<&'a [u8]>, Box<dyn std::error::Error>> {
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let (identity, uri) = (
            self.credentials.clone().into(),
            format!("{}{}", self.endpoint, request.target),
        );
        let parameters = aws_sigv4::sign::v4::SigningParams::builder()
            .identity(&identity)
            .region(&self.region);
        let parameters = parameters
            .name("s3")
            .time(SystemTime::now())
            .settings(settings)
            .build()?
            .into();
        let headers = request.headers.iter().map(|(name, value)| (*name, value.as_str()));
        let signable = SignableRequest::new(
            request.method.as_str(),
            &uri,
            headers.clone(),
            SignableBody::UnsignedPayload,
        )?;
        let signature = sign(signable, &parameters)?.into_parts().0;
        let headers = headers.chain(signature.headers());
        let builder = http::Request::builder().method(&request.method).uri(&uri);
        Ok(headers
            .fold(builder, |builder, (name, value)| builder.header(name, value))
            .body(body)?)
    }

    /// Once.
    pub fn send(&self, request: &Request, body: &[u8]) -> Result<Response<'_>, Error> {
        let signed = self
            .signed(request, body)
            .map_err(|cause| Error::Config(format!("cannot sign a request: {cause}")))?;
        let has_body = [Method::PUT, Method::POST].contains(&request.method);
        let response = if has_body {
            self.agent.run(signed)
        } else {
            self.agent.run(signed.map(drop))
        };
        let response = Response(response.map_err(|cause| self.unanswered(cause))?, self);
        if response.0.status().is_success() {
            return Ok(response);
        }
        Err(response
            .document::<Failure>()
            .err()
            .expect("its status is not one of success"))
    }

    pub fn call(&self, request: &Request) -> Result<Response<'_>, Error> {
        with_retries(|| self.send(request, &[]))
    }
}

pub fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    for failures in 0..ATTEMPTS - 1 {
        match attempt() {
            Err(error) if error.is_transient() => std::thread::sleep(FIRST_PAUSE * 4u32.pow(failures)),
            result => return result,
        }
    }
    attempt()
}
