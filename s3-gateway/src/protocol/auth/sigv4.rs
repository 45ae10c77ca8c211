//! Checking AWS Signature Version 4, in a header or in a presigned URL.

use std::borrow::Cow;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use percent_encoding::utf8_percent_encode;
use sha2::{Digest, Sha256};

use super::{User, Users};
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::request::{ESCAPED, ESCAPED_IN_PATH, Request, STATUS_ONLY_HEADER, is_amz};
use crate::protocol::time;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const SKEW_MAX_MS: u64 = 15 * 60 * 1000;
const EXPIRY_MAX_SECONDS: u64 = 7 * 24 * 3600;
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";
const EMPTY_SHA256: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

#[derive(Clone)]
pub(super) struct SigningKey(Hmac<Sha256>);

impl SigningKey {
    pub fn derive(secret: &str, scope: &str) -> Self {
        let keyed = |key: &[u8]| Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
        let first = keyed(format!("AWS4{secret}").as_bytes());
        Self(scope.split('/').fold(first, |key, step| {
            keyed(&key.chain_update(step).finalize().into_bytes())
        }))
    }

    /// In constant time.
    fn has_signed(&self, lines: &[&str], signature: &str) -> bool {
        let mut claimed = [0; 32];
        hex::decode_to_slice(signature, &mut claimed).is_ok()
            && self
                .0
                .clone()
                .chain_update(lines.join("\n"))
                .verify_slice(&claimed)
                .is_ok()
    }
}

fn mismatch() -> S3Error {
    Code::SignatureDoesNotMatch.because("The request signature we calculated does not match the signature you provided")
}

/// Each chunk's signature covers the one before it, starting from the request's.
pub struct ChunkVerifier {
    key: SigningKey,
    date: String,
    scope: String,
    previous: String,
}

impl ChunkVerifier {
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn new(secret: &str, date: &str, scope: &str, seed: &str) -> Box<Self> {
        Box::new(Self {
            key: SigningKey::derive(secret, scope),
            date: date.into(),
            scope: scope.into(),
            previous: seed.into(),
        })
    }

    pub fn chunk(&mut self, sha256: &[u8], signature: &str) -> Result<()> {
        self.verify(
            "AWS4-HMAC-SHA256-PAYLOAD",
            &[EMPTY_SHA256, &hex::encode(sha256)],
            signature,
        )
    }

    pub fn trailer(&mut self, sha256: &[u8], signature: &str) -> Result<()> {
        self.verify("AWS4-HMAC-SHA256-TRAILER", &[&hex::encode(sha256)], signature)
    }

    fn verify(&mut self, kind: &str, hashes: &[&str], signature: &str) -> Result<()> {
        let valid = self.key.has_signed(
            &[&[kind, &self.date, &self.scope, &self.previous], hashes].concat(),
            signature,
        );
        signature.clone_into(&mut self.previous);
        if valid { Ok(()) } else { Err(mismatch()) }
    }
}

pub enum PayloadMode {
    Unsigned,
    Sha256([u8; 32]),
    Chunked {
        verifier: Option<Box<ChunkVerifier>>,
        has_trailer: bool,
    },
}

pub struct Signed {
    pub user: Arc<User>,
    pub payload: PayloadMode,
}

/// What a request says about its own signature.
struct Claim<'a> {
    credential: &'a str,
    signed_headers: &'a str,
    signature: &'a str,
    date: String,
    payload: &'a str,
    is_presigned: bool,
}

impl<'a> Claim<'a> {
    fn from_header(request: &'a Request, authorization: &'a str, now_ms: u64) -> Result<Self> {
        let fields = authorization
            .strip_prefix(ALGORITHM)
            .ok_or_else(unsupported_mechanism)?;
        let field = |name: &str| {
            let found = fields
                .split(',')
                .find_map(|field| field.trim().strip_prefix(name)?.strip_prefix('='));
            found.ok_or_else(|| {
                Code::AuthorizationHeaderMalformed.because(format!("The authorization header has no {name}"))
            })
        };
        let date = request.header("x-amz-date").map(str::to_owned);
        let date = date
            .or_else(|| {
                request
                    .header("date")
                    .and_then(time::parse_http_date)
                    .map(time::amz_date)
            })
            .unwrap_or_default();
        let signed_ms = time::parse_amz_date(&date)
            .ok_or(Code::AccessDenied.because("A valid x-amz-date or Date header is required"))?;
        if signed_ms.abs_diff(now_ms) > SKEW_MAX_MS {
            return Code::RequestTimeTooSkewed.fail(format!(
                "The request's time is more than 15 minutes from {}",
                time::amz_date(now_ms)
            ));
        }
        let payload = request.header("x-amz-content-sha256");
        Ok(Self {
            credential: field("Credential")?,
            signed_headers: field("SignedHeaders")?,
            signature: field("Signature")?,
            date,
            payload: payload.ok_or(
                Code::InvalidRequest.because("Missing required header for this request: x-amz-content-sha256"),
            )?,
            is_presigned: false,
        })
    }

    fn from_query(request: &'a Request, now_ms: u64) -> Result<Self> {
        let invalid = |name| Code::AuthorizationQueryParametersError.because(format!("{name} is missing or not valid"));
        let field = |name| request.parameter(name).ok_or_else(|| invalid(name));
        if field("X-Amz-Algorithm")? != ALGORITHM {
            return Err(unsupported_mechanism());
        }
        let date = field("X-Amz-Date")?;
        let signed_ms = time::parse_amz_date(date).ok_or_else(|| invalid("X-Amz-Date"))?;
        let lifetime: i64 = field("X-Amz-Expires")?.parse().map_err(|_| invalid("X-Amz-Expires"))?;
        if lifetime > EXPIRY_MAX_SECONDS.cast_signed() {
            return Code::AuthorizationQueryParametersError
                .fail(format!("X-Amz-Expires may be at most {EXPIRY_MAX_SECONDS}"));
        } else if now_ms >= signed_ms.saturating_add_signed(lifetime.saturating_mul(1000)) {
            return Code::AccessDenied.fail("Request has expired");
        } else if signed_ms > now_ms + SKEW_MAX_MS {
            return Code::AccessDenied.fail("Request is not valid yet");
        }
        Ok(Self {
            credential: field("X-Amz-Credential")?,
            signed_headers: field("X-Amz-SignedHeaders")?,
            signature: field("X-Amz-Signature")?,
            date: date.into(),
            payload: request
                .parameter("X-Amz-Content-Sha256")
                .or(request.header("x-amz-content-sha256"))
                .unwrap_or(UNSIGNED),
            is_presigned: true,
        })
    }

    /// The access key, and the scope.
    fn credential(&self, required_region: &str) -> Result<(&'a str, &'a str)> {
        let code = if self.is_presigned {
            Code::AuthorizationQueryParametersError
        } else {
            Code::AuthorizationHeaderMalformed
        };
        let (access_key, scope) = self.credential.split_once('/').unwrap_or_default();
        match scope.split('/').collect::<Vec<_>>()[..] {
            [day, region, "s3", "aws4_request"] if day == &self.date[..8] => {
                if required_region.is_empty() || region == required_region {
                    return Ok((access_key, scope));
                }
                let wrong = code.because(format!("The region '{region}' is wrong; expecting '{required_region}'"));
                Err(wrong
                    .with_header("x-amz-bucket-region", required_region)
                    .with_detail("Region", required_region))
            }
            _ => code.fail(
                "The credential must be of the form ACCESS-KEY/DAY/REGION/s3/aws4_request, for the day of the request",
            ),
        }
    }

    /// Whoever could add a header to a signed request could turn it into a copy, or aim its RDMA.
    fn require_all_signed(&self, request: &Request) -> Result<()> {
        // The payload's hash is part of the signature whether or not its header is.
        let matters = |name: &&str| (is_amz(name) && *name != "x-amz-content-sha256") || *name == STATUS_ONLY_HEADER;
        let mut required = request
            .headers
            .keys()
            .map(http::HeaderName::as_str)
            .filter(matters)
            .chain(["host"]);
        match required.find(|name| !self.signed_headers.split(';').any(|signed| signed == *name)) {
            Some(name) => Code::AccessDenied.fail(format!(
                "There were headers present in the request which were not signed: {name}"
            )),
            None => Ok(()),
        }
    }

    fn canonical_hash(&self, request: &Request, path: &str) -> String {
        let encode = |text| Cow::<str>::from(utf8_percent_encode(text, ESCAPED));
        let parameters = request
            .query
            .iter()
            .filter(|(name, _)| !(self.is_presigned && name == "X-Amz-Signature"));
        let mut parameters: Vec<_> = parameters.map(|(name, value)| (encode(name), encode(value))).collect();
        parameters.sort_unstable();

        let mut text = Vec::with_capacity(1024);
        let mut add = |pieces: &[&[u8]]| pieces.iter().for_each(|piece| text.extend_from_slice(piece));
        let between = |index: usize, separator: &'static [u8]| if index == 0 { &[][..] } else { separator };
        add(&[request.method.as_str().as_bytes(), b"\n", path.as_bytes(), b"\n"]);
        for (index, (name, value)) in parameters.iter().enumerate() {
            add(&[between(index, b"&"), name.as_bytes(), b"=", value.as_bytes()]);
        }
        add(&[b"\n"]);
        for name in self.signed_headers.split(';') {
            add(&[name.as_bytes(), b":"]);
            for (index, value) in request.headers.get_all(name).iter().enumerate() {
                add(&[between(index, b",")]);
                let words = value
                    .as_bytes()
                    .split(u8::is_ascii_whitespace)
                    .filter(|word| !word.is_empty());
                words
                    .enumerate()
                    .for_each(|(index, word)| add(&[between(index, b" "), word]));
            }
            add(&[b"\n"]);
        }
        add(&[b"\n", self.signed_headers.as_bytes(), b"\n", self.payload.as_bytes()]);
        hex::encode(Sha256::digest(text))
    }

    fn payload_mode(&self, key: SigningKey, scope: &str) -> Result<PayloadMode> {
        let verifier = || {
            Some(Box::new(ChunkVerifier {
                key,
                date: self.date.clone(),
                scope: scope.into(),
                previous: self.signature.into(),
            }))
        };
        Ok(match self.payload {
            UNSIGNED => PayloadMode::Unsigned,
            "STREAMING-UNSIGNED-PAYLOAD-TRAILER" => PayloadMode::Chunked {
                verifier: None,
                has_trailer: true,
            },
            "STREAMING-AWS4-HMAC-SHA256-PAYLOAD" => PayloadMode::Chunked {
                verifier: verifier(),
                has_trailer: false,
            },
            "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER" => PayloadMode::Chunked {
                verifier: verifier(),
                has_trailer: true,
            },
            digest => {
                let invalid = |_| {
                    Code::InvalidArgument.because("x-amz-content-sha256 is neither a SHA-256 nor a known payload mode")
                };
                PayloadMode::Sha256(hex::FromHex::from_hex(digest).map_err(invalid)?)
            }
        })
    }
}

fn unsupported_mechanism() -> S3Error {
    Code::InvalidRequest
        .because("The authorization mechanism you have provided is not supported. Please use AWS4-HMAC-SHA256.")
}

/// An empty `region` accepts any.
pub fn verify(request: &Request, users: &Users, region: &str, now_ms: u64) -> Result<Signed> {
    let claim = match (request.header("authorization"), request.has("X-Amz-Algorithm")) {
        (Some(_), true) => return Code::InvalidArgument.fail("Only one authorization mechanism is allowed"),
        (Some(authorization), false) => Claim::from_header(request, authorization, now_ms)?,
        (None, true) => Claim::from_query(request, now_ms)?,
        (None, false) if request.has("AWSAccessKeyId") => return Err(unsupported_mechanism()),
        (None, false) => return Code::AccessDenied.fail("Anonymous access is not allowed"),
    };
    let (access_key, scope) = claim.credential(region)?;
    let user = users
        .with_access_key(access_key)
        .ok_or(Code::InvalidAccessKeyId.because("The access key does not exist"))?;
    // Each name is looked up and hashed, so a long list of repeats would cost far more than it takes to send.
    if !claim
        .signed_headers
        .split(';')
        .is_sorted_by(|before, after| before < after)
    {
        return Code::AuthorizationHeaderMalformed.fail("The signed headers must be sorted, and none repeated");
    }
    claim.require_all_signed(request)?;

    let key = user.signing_key(scope);
    let is_signed = |path: &str| {
        key.has_signed(
            &[ALGORITHM, &claim.date, scope, &claim.canonical_hash(request, path)],
            claim.signature,
        )
    };
    // Some clients sign the path as they send it, with other characters escaped. It names the same key.
    if !is_signed(&utf8_percent_encode(&request.path, ESCAPED_IN_PATH).to_string()) && !is_signed(request.uri.path()) {
        return Err(mismatch());
    }
    Ok(Signed {
        user: user.clone(),
        payload: claim.payload_mode(key, scope)?,
    })
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use aws_sigv4::http_request::*;

    use super::*;
    use crate::protocol::auth::UserConfig;

    const NOW_MS: u64 = 1_790_000_000_000;

    fn users() -> Users {
        let mut users = Users::default();
        users
            .add(UserConfig {
                name: "one".into(),
                access_key: "key".into(),
                secret_key: Some("secret".into()),
                secret_key_file: None,
            })
            .unwrap();
        users
    }

    /// Signs with AWS's own implementation.
    fn signed(uri: &str, meta: &str, presigned: bool) -> http::request::Parts {
        let mut settings = SigningSettings::default();
        (settings.percent_encoding_mode, settings.uri_path_normalization_mode) =
            (PercentEncodingMode::Single, UriPathNormalizationMode::Disabled);
        if presigned {
            (settings.signature_location, settings.expires_in) =
                (SignatureLocation::QueryParams, Some(Duration::from_secs(60)));
        } else {
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        }
        let identity = aws_credential_types::Credentials::new("key", "secret", None, None, "test").into();
        let parameters = aws_sigv4::sign::v4::SigningParams::builder()
            .identity(&identity)
            .region("north")
            .name("s3");
        let parameters = parameters
            .time(UNIX_EPOCH + Duration::from_millis(NOW_MS))
            .settings(settings)
            .build()
            .unwrap()
            .into();
        let headers = [
            ("host", "localhost:9000"),
            ("x-amz-meta-a", meta),
            ("x-amz-meta-a", "again"),
        ];
        let signable = SignableRequest::new("PUT", uri, headers.into_iter(), SignableBody::UnsignedPayload).unwrap();
        let mut request = headers
            .iter()
            .fold(http::Request::put(uri), |request, (name, value)| {
                request.header(*name, *value)
            })
            .body(())
            .unwrap();
        sign(signable, &parameters)
            .unwrap()
            .into_parts()
            .0
            .apply_to_request_http1x(&mut request);
        request.into_parts().0
    }

    fn verdict(head: http::request::Parts, region: &str, now_ms: u64) -> Result<(), Code> {
        verify(&Request::parse(head, "").unwrap(), &users(), region, now_ms)
            .map(drop)
            .map_err(|error| error.code)
    }

    #[test]
    fn whatever_aws_signs_verifies_and_no_change_to_it_does() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut text = |alphabet: &str| -> String {
            (0..random.usize(1..9))
                .map(|_| random.choice(alphabet.chars().collect::<Vec<_>>()).unwrap())
                .collect()
        };
        for round in 0..500 {
            let [key, name, value] = [ESCAPED_IN_PATH, ESCAPED, ESCAPED]
                .map(|set| utf8_percent_encode(&text("aZ0/. +%&=?~-é\n"), set).to_string());
            let head = signed(
                &format!("http://localhost:9000/bucket/{key}?{name}={value}&uploads"),
                &format!("a{}b", text("x  ,")),
                round % 2 == 0,
            );
            assert_eq!(verdict(head.clone(), "", NOW_MS), Ok(()), "{}", head.uri);

            let mut changed = head.clone();
            changed.uri = head.uri.to_string().replace("/bucket/", "/bucket/x").parse().unwrap();
            assert_eq!(verdict(changed, "", NOW_MS), Err(Code::SignatureDoesNotMatch));
            let mut changed = head.clone();
            changed.headers.append("x-amz-meta-a", "more".parse().unwrap());
            assert_eq!(verdict(changed, "", NOW_MS), Err(Code::SignatureDoesNotMatch));
            let mut changed = head;
            changed
                .headers
                .append("x-amz-copy-source", "other/key".parse().unwrap());
            assert_eq!(verdict(changed, "", NOW_MS), Err(Code::AccessDenied));
        }
    }

    #[test]
    fn time_and_region_are_enforced() {
        let head = |presigned| signed("http://localhost:9000/bucket/key", "", presigned);
        assert_eq!(verdict(head(false), "north", NOW_MS + SKEW_MAX_MS), Ok(()));
        assert_eq!(
            verdict(head(false), "", NOW_MS + SKEW_MAX_MS + 1),
            Err(Code::RequestTimeTooSkewed)
        );
        assert_eq!(
            verdict(head(false), "", NOW_MS - SKEW_MAX_MS - 1),
            Err(Code::RequestTimeTooSkewed)
        );
        assert_eq!(
            verdict(head(false), "south", NOW_MS),
            Err(Code::AuthorizationHeaderMalformed)
        );
        assert_eq!(verdict(head(true), "", NOW_MS + 59_999), Ok(()));
        assert_eq!(verdict(head(true), "", NOW_MS + 60_000), Err(Code::AccessDenied));
        assert_eq!(
            verdict(head(true), "", NOW_MS - SKEW_MAX_MS - 1),
            Err(Code::AccessDenied)
        );
    }
}
