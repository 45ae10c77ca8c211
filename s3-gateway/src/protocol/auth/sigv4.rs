//! Checking AWS Signature Version 4, in a header or in a presigned URL.

use std::borrow::Cow;

use percent_encoding::utf8_percent_encode;

use super::canonical::{self, Spelling};
use super::claim::{ALGORITHM, Claim, Credential};
use super::payload::PayloadMode;
use super::signed::{Signed, Terms};
use super::{mismatch, proxies};
use crate::protocol::error::Result;
use crate::protocol::request::{ESCAPED_IN_PATH, Request};

pub(super) fn verify<'a>(request: &Request, terms: &Terms<'a>) -> Result<Signed<'a>> {
    let claim = Claim::of(request, terms.now_ms)?;
    let Credential { access_key, scope } = claim.credential(terms.region)?;
    let user = terms.user(access_key)?;
    claim.check_signed_headers(request)?;

    let key = terms.signing_keys.of(user, scope);
    let is_signed = |spelling: &Spelling| {
        let request_hash = canonical::hash(request, &claim, spelling);
        key.has_signed(&[ALGORITHM, &claim.date, scope, request_hash.as_str()], claim.signature)
    };
    let standard_path = Cow::from(utf8_percent_encode(&request.path, ESCAPED_IN_PATH));
    // Some clients sign the path as they send it, with other characters escaped. It names the same key.
    let sent_path = request.uri.path();
    let is_signed_with = |headers: &[(&str, String)]| {
        is_signed(&Spelling::new(&standard_path, headers))
            || (sent_path != standard_path && is_signed(&Spelling::new(sent_path, headers)))
    };
    let was_signed_before_a_proxy = || {
        let guesses = proxies::original_headers(request, &claim, terms.domain);
        guesses.iter().any(|headers| is_signed_with(headers))
    };
    if !is_signed_with(&[]) && !was_signed_before_a_proxy() {
        return Err(mismatch::of_sigv4(request, &claim, scope, &standard_path));
    }
    Ok(Signed {
        user,
        payload: PayloadMode::of(&claim, key, scope)?,
    })
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use aws_sigv4::http_request::{
        PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SignatureLocation, SigningSettings,
        UriPathNormalizationMode, sign,
    };
    use aws_sigv4::sign::v4::SigningParams;
    use http::request::Parts;
    use percent_encoding::AsciiSet;

    use super::*;
    use crate::protocol::auth::claim::SKEW_MAX_MS;
    use crate::protocol::auth::{SigningKeys, UserConfig, Users};
    use crate::protocol::error::Code;
    use crate::protocol::request::ESCAPED;

    const NOW_MS: u64 = 1_790_000_000_000;
    const REGION: &str = "north";
    const ANY_REGION: &str = "";

    fn users() -> Users {
        let user = UserConfig {
            name: "one".into(),
            access_key: "key".into(),
            secret_key: Some("secret".into()),
            secret_key_file: None,
            may_create_buckets: None,
        };
        let mut users = Users::default();
        users.add(user).unwrap();
        users
    }

    /// The settings with which AWS's SDK signs for S3. A presigned URL lasts a minute.
    fn s3_settings(location: SignatureLocation) -> SigningSettings {
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.signature_location = location;
        if location == SignatureLocation::QueryParams {
            settings.expires_in = Some(Duration::from_secs(60));
        } else {
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        }
        settings
    }

    /// The head of a PUT that AWS's own implementation has signed. It has one header twice, first with `metadata`.
    fn signed_by_aws(uri: &str, metadata: &str, location: SignatureLocation) -> Parts {
        let identity = aws_credential_types::Credentials::new("key", "secret", None, None, "test").into();
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(REGION)
            .name("s3")
            .time(UNIX_EPOCH + Duration::from_millis(NOW_MS))
            .settings(s3_settings(location))
            .build()
            .unwrap();
        let headers = [
            ("host", "localhost:9000"),
            ("x-amz-meta-a", metadata),
            ("x-amz-meta-a", "again"),
        ];
        let signable = SignableRequest::new("PUT", uri, headers.into_iter(), SignableBody::UnsignedPayload).unwrap();
        let (instructions, _signature) = sign(signable, &parameters.into()).unwrap().into_parts();

        let mut request = http::Request::put(uri).body(()).unwrap();
        for (name, value) in headers {
            request.headers_mut().append(name, value.parse().unwrap());
        }
        instructions.apply_to_request_http1x(&mut request);
        request.into_parts().0
    }

    fn verdict(head: &Parts, region: &str, now_ms: u64) -> Result<(), Code> {
        let request = Request::parse(head.clone(), "").unwrap();
        let users = users();
        let signing_keys = SigningKeys::default();
        let terms = Terms {
            region,
            ..Terms::usual(&users, &signing_keys, now_ms)
        };
        match verify(&request, &terms) {
            Ok(_) => Ok(()),
            Err(error) => Err(error.code),
        }
    }

    fn random_text(random: &mut fastrand::Rng, alphabet: &str) -> String {
        let characters: Vec<char> = alphabet.chars().collect();
        let length = random.usize(1..9);
        (0..length).map(|_| random.choice(&characters).unwrap()).collect()
    }

    fn random_uri(random: &mut fastrand::Rng) -> String {
        let mut piece = |escaped: &'static AsciiSet| {
            let text = random_text(random, "aZ0/. +%&=?~-é\n");
            utf8_percent_encode(&text, escaped).to_string()
        };
        let key = piece(ESCAPED_IN_PATH);
        let name = piece(ESCAPED);
        let value = piece(ESCAPED);
        format!("http://localhost:9000/bucket/{key}?{name}={value}&uploads")
    }

    fn with_header(head: &Parts, name: &'static str, value: &str) -> Parts {
        let mut changed = head.clone();
        changed.headers.append(name, value.parse().unwrap());
        changed
    }

    #[test]
    fn whatever_aws_signs_verifies_and_no_change_to_it_does() {
        let mut random = fastrand::Rng::with_seed(4);
        let locations = [SignatureLocation::QueryParams, SignatureLocation::Headers];
        for location in locations.into_iter().cycle().take(500) {
            let uri = random_uri(&mut random);
            let metadata = format!("a{}b", random_text(&mut random, "x  ,"));
            let head = signed_by_aws(&uri, &metadata, location);
            assert_eq!(verdict(&head, ANY_REGION, NOW_MS), Ok(()), "{}", head.uri);

            let mut other_key = head.clone();
            other_key.uri = head.uri.to_string().replace("/bucket/", "/bucket/x").parse().unwrap();
            assert_eq!(
                verdict(&other_key, ANY_REGION, NOW_MS),
                Err(Code::SignatureDoesNotMatch)
            );

            let more_metadata = with_header(&head, "x-amz-meta-a", "more");
            assert_eq!(
                verdict(&more_metadata, ANY_REGION, NOW_MS),
                Err(Code::SignatureDoesNotMatch)
            );

            let turned_into_copy = with_header(&head, "x-amz-copy-source", "other/key");
            assert_eq!(verdict(&turned_into_copy, ANY_REGION, NOW_MS), Err(Code::AccessDenied));
        }
    }

    #[test]
    fn time_and_region_are_enforced_for_a_header() {
        let head = signed_by_aws("http://localhost:9000/bucket/key", "", SignatureLocation::Headers);
        assert_eq!(verdict(&head, REGION, NOW_MS + SKEW_MAX_MS), Ok(()));
        for now_ms in [NOW_MS + SKEW_MAX_MS + 1, NOW_MS - SKEW_MAX_MS - 1] {
            assert_eq!(verdict(&head, ANY_REGION, now_ms), Err(Code::RequestTimeTooSkewed));
        }
        assert_eq!(verdict(&head, "south", NOW_MS), Err(Code::AuthorizationHeaderMalformed));
    }

    #[test]
    fn a_presigned_url_is_valid_for_its_lifetime() {
        let head = signed_by_aws("http://localhost:9000/bucket/key", "", SignatureLocation::QueryParams);
        assert_eq!(verdict(&head, ANY_REGION, NOW_MS + 59_999), Ok(()));
        for now_ms in [NOW_MS + 60_000, NOW_MS - SKEW_MAX_MS - 1] {
            assert_eq!(verdict(&head, ANY_REGION, now_ms), Err(Code::AccessDenied));
        }
    }
}
