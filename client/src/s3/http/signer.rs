//! Signing a request with SigV4. The payload is left unsigned, since it may never pass through the processor.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
    sign,
};
use aws_sigv4::sign::v4::SigningParams;

use super::request::S3Request;
use crate::s3::config::Config;

pub struct Signer {
    region: String,
    credentials: Credentials,
}

/// The ways in which S3 departs from the signatures of AWS's other services.
fn s3_signing_settings() -> SigningSettings {
    let mut settings = SigningSettings::default();
    settings.percent_encoding_mode = PercentEncodingMode::Single;
    settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
    settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
    settings
}

impl Signer {
    pub fn new(config: &Config) -> Self {
        let session_token = config.session_token.clone();
        let expiry = None;
        Self {
            region: config.region.clone(),
            credentials: Credentials::new(&config.access_key, &config.secret_key, session_token, expiry, "kantele"),
        }
    }

    /// The head of the request to this URL, with the headers that sign it for the present time.
    pub fn sign(&self, request: &S3Request, url: &str) -> Result<http::Request<()>, Box<dyn std::error::Error>> {
        let identity = self.credentials.clone().into();
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name("s3")
            .time(SystemTime::now())
            .settings(s3_signing_settings())
            .build()?;
        let own_headers = request.headers.iter().map(|(name, value)| (*name, value.as_str()));
        let method = request.method.as_str();
        let signable = SignableRequest::new(method, url, own_headers.clone(), SignableBody::UnsignedPayload)?;
        let (instructions, _signature) = sign(signable, &parameters.into())?.into_parts();

        let mut builder = http::Request::builder().method(&request.method).uri(url);
        for (name, value) in own_headers.chain(instructions.headers()) {
            builder = builder.header(name, value);
        }
        Ok(builder.body(())?)
    }
}
