//! The header by which one target vouches for a request to another: which shard it is for, and where its client is.
//!
//! Invariants:
//! - A stamp is good for one method, URI, bucket and client's signature, and for as long as such a signature is.

use std::fmt::Write;
use std::net::IpAddr;

use hmac::{Hmac, KeyInit, Mac};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use kantele_etcd::Revision;
use sha2::Sha256;

use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;

pub const STAMP_HEADER: HeaderName = HeaderName::from_static("x-kantele-stamp");
/// How far the clocks of two targets may differ. A client's may differ as much.
const SKEW_MS_MAX: u64 = 15 * 60 * 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    pub shard: String,
    /// The receiver must have a catalog that is as new as this, or it could send the request back.
    pub revision: Revision,
    /// How many targets have passed the request on.
    pub hops: u8,
    pub client: IpAddr,
}

/// What a stamp is tied to.
pub struct Stamped<'a> {
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    /// Two targets whose options `domain` differ would find different buckets in one request.
    pub bucket: &'a str,
}

impl<'a> From<&'a Request> for Stamped<'a> {
    fn from(request: &'a Request) -> Self {
        Self {
            method: &request.method,
            uri: &request.uri,
            headers: &request.headers,
            bucket: &request.bucket,
        }
    }
}

pub struct StampKey(Hmac<Sha256>);

impl StampKey {
    pub fn new(secret: &str) -> Self {
        Self(Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length"))
    }

    fn mac(&self, fields: &str, request: &Stamped<'_>) -> Hmac<Sha256> {
        let signature = request
            .headers
            .get(AUTHORIZATION)
            .map_or(&[][..], HeaderValue::as_bytes);
        let path = request.uri.path_and_query().map_or("", |path| path.as_str());
        let mut mac = self.0.clone();
        // None of these can have a line break but the bucket, which comes last.
        for line in [
            fields.as_bytes(),
            request.method.as_str().as_bytes(),
            path.as_bytes(),
            signature,
        ] {
            mac.update(line);
            mac.update(b"\n");
        }
        mac.chain_update(request.bucket)
    }

    pub fn seal(&self, stamp: &Stamp, request: &Stamped<'_>, now_ms: u64) -> HeaderValue {
        let Stamp {
            shard,
            revision,
            hops,
            client,
        } = stamp;
        let mut text = String::with_capacity(192);
        write!(text, "{shard} {revision} {hops} {client} {now_ms}").expect("a string takes anything");
        let mac: [u8; 32] = self.mac(&text, request).finalize().into_bytes().into();
        text.extend([" ", hex::Buffer::<32>::new().format(&mac)]);
        HeaderValue::try_from(text).expect("a shard's name is plain ASCII")
    }

    pub fn open(&self, sealed: &HeaderValue, request: &Stamped<'_>, now_ms: u64) -> Result<Stamp> {
        let Some((stamp, sealed_ms)) = self.read(sealed, request) else {
            return Code::AccessDenied.fail(format!(
                "{STAMP_HEADER} is not that of a target of this cluster, or the targets' options domain differ"
            ));
        };
        if sealed_ms.abs_diff(now_ms) > SKEW_MS_MAX {
            return Code::ServiceUnavailable.fail("The clocks of two targets differ by more than 15 minutes");
        }
        Ok(stamp)
    }

    fn read(&self, sealed: &HeaderValue, request: &Stamped<'_>) -> Option<(Stamp, u64)> {
        let (fields, mac) = sealed.to_str().ok()?.rsplit_once(' ')?;
        let mac: [u8; 32] = hex::decode_to_array(mac).ok()?;
        self.mac(fields, request).verify_slice(&mac).ok()?;
        let mut fields = fields.split(' ');
        let stamp = Stamp {
            shard: fields.next()?.into(),
            revision: fields.next()?.parse().ok()?,
            hops: fields.next()?.parse().ok()?,
            client: fields.next()?.parse().ok()?,
        };
        Some((stamp, fields.next()?.parse().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW_MS: u64 = 1_790_000_000_000;

    fn request(method: Method, uri: &str, signature: &str, domain: &str) -> Request {
        let builder = http::Request::builder().method(method).uri(uri);
        let builder = builder
            .header("host", "host.example.com")
            .header(AUTHORIZATION, signature);
        Request::parse(builder.body(()).unwrap().into_parts().0, domain).unwrap()
    }

    #[test]
    fn a_stamp_is_good_only_as_it_was_sealed() {
        let key = StampKey::new("secret");
        let stamp = Stamp {
            shard: "a".into(),
            revision: 9,
            hops: 1,
            client: "10.0.0.1".parse().unwrap(),
        };
        let original = request(Method::GET, "/bucket/key", "signed", "");
        let sealed = key.seal(&stamp, &(&original).into(), NOW_MS);
        let open = |key: &StampKey, sealed, request: &Request, now_ms| key.open(sealed, &request.into(), now_ms).ok();
        assert_eq!(open(&key, &sealed, &original, NOW_MS + SKEW_MS_MAX), Some(stamp));

        assert_eq!(open(&key, &sealed, &original, NOW_MS + SKEW_MS_MAX + 1), None);
        assert_eq!(open(&StampKey::new("other"), &sealed, &original, NOW_MS), None);
        let other_client = sealed
            .to_str()
            .unwrap()
            .replace("10.0.0.1", "10.0.0.2")
            .parse()
            .unwrap();
        assert_eq!(open(&key, &other_client, &original, NOW_MS), None);
        for other in [
            request(Method::DELETE, "/bucket/key", "signed", ""),
            request(Method::GET, "/bucket/key?acl", "signed", ""),
            request(Method::GET, "/bucket/key", "signed by another", ""),
            request(Method::GET, "/bucket/key", "signed", "example.com"),
        ] {
            assert_eq!(open(&key, &sealed, &other, NOW_MS), None);
        }
    }
}
