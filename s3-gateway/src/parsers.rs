//! One entry point for each parser of client or disk bytes, with what must hold for any input.
//!
//! The fuzzer drives them, and so do the seeded tests below. A parser that refused everything would keep all of these
//! properties. So each entry point also returns whether its input was accepted, and the tests check that too.

use bytes::Bytes;
use kantele_batch::{Kind, Malformed, ManifestReader, ManifestWriter, Outcome};
use kantele_token::{Endpoint, Token};

use crate::operations::parse_as_every_document;
use crate::protocol::auth::{self, ChunkVerifier, Terms, UserConfig, Users};
use crate::protocol::error::Code;
use crate::protocol::metadata::{self as stored, Etag, Metadata};
use crate::protocol::request::{KEY_BYTES_MAX, Request};
use crate::protocol::xml::{self, Xml};
use crate::protocol::{encoded_words, form, range, time};
use crate::transport::body::{Decoder, Expected};
use crate::transport::window::{Memories, Offer};

/// The secret of the only user. No input is signed with it.
const SECRET: &str = "unguessed";
const NOW: &str = "20260101T000000Z";

/// Reads the input as a URI on its first line, and a `NAME:VALUE` header on each further line.
/// Returns whether the request passed every check before the comparison of its signature.
pub fn request_head(input: &[u8]) -> bool {
    let Some(mut request) = parse_head(input) else {
        return false;
    };
    assert!(request.key.len() <= KEY_BYTES_MAX);
    assert!(request.key.is_empty() || !request.bucket.is_empty());

    let now_ms = time::parse_amz_date(NOW).expect("the date is valid");
    let users = one_user();
    let signing_keys = auth::SigningKeys::default();
    let Err(refusal) = auth::verify(&request, &Terms::usual(&users, &signing_keys, now_ms)) else {
        panic!("a request was accepted although it was not signed with the secret");
    };
    // A signed request would go on to these. Here they must only not panic.
    let _ = request.adopt_parameters_as_headers();
    let _ = Expected::of(&request);
    let _ = Offer::of(&request, Some(0));
    refusal.code == Code::SignatureDoesNotMatch
}

fn parse_head(input: &[u8]) -> Option<Request> {
    let mut lines = input.split(|&byte| byte == b'\n');
    let mut builder = http::Request::put(lines.next()?);
    for line in lines {
        let mut halves = line.splitn(2, |&byte| byte == b':');
        let name = halves.next()?;
        let value = halves.next().unwrap_or_default();
        builder = builder.header(name, value);
    }
    let (head, ()) = builder.body(()).ok()?.into_parts();
    Request::parse(head, "example.test").ok()
}

fn one_user() -> Users {
    let user = UserConfig {
        name: "user".into(),
        access_key: "key".into(),
        secret_key: Some(SECRET.into()),
        secret_key_file: None,
        may_create_buckets: None,
    };
    let mut users = Users::default();
    users.add(user).expect("the user is valid");
    users
}

/// Reads the input as an `aws-chunked` body. However it is cut into frames, the outcome is the same, and without the
/// secret no signed body passes. Returns whether it is a valid unsigned body.
pub fn chunked(input: &[u8]) -> bool {
    let decode = |frame_bytes, verifier| {
        let mut decoder = Decoder::new(verifier, true);
        let data = decode_in_frames(&mut decoder, input, frame_bytes)?;
        Some((data, decoder.trailer))
    };
    let in_one_frame = decode(usize::MAX, None);
    assert_eq!(decode(3, None), in_one_frame);
    let verifier = ChunkVerifier::new(SECRET, NOW, "scope", "00");
    assert_eq!(decode(usize::MAX, Some(verifier)), None);
    in_one_frame.is_some()
}

/// The body's data, or `None` if the decoder refuses the body.
fn decode_in_frames(decoder: &mut Decoder, body: &[u8], frame_bytes: usize) -> Option<Vec<u8>> {
    let mut data = Vec::new();
    for mut frame in body.chunks(frame_bytes).map(Bytes::copy_from_slice) {
        while let Some(piece) = decoder.decode(&mut frame).ok()? {
            data.extend_from_slice(&piece);
        }
    }
    decoder.finish().ok()?;
    Some(data)
}

/// Reads the input as each kind of document that a request can have, and returns how many kinds accept it. Also writes
/// the input as an element's text, which must read back the same.
pub fn xml(input: &[u8]) -> usize {
    #[derive(serde::Deserialize)]
    struct Document {
        text: String,
    }
    if let Ok(text) = str::from_utf8(input)
        && xml::is_legal(text)
    {
        let written = Xml::new("Document").field("text", text).finish();
        let read: Document = xml::parse(written.as_bytes()).expect("we wrote the document");
        assert_eq!(read.text, text);
    }
    parse_as_every_document(input)
}

/// Reads the input as stored attributes, in each of the ways to read them, which must agree. What is read must survive
/// being stored again. Returns whether the attributes are valid.
pub fn metadata(input: &[u8]) -> bool {
    let etag = Etag::of(input);
    let part_checksums = stored::part_checksums(input).count();
    let summary = Metadata::decode_summary(input).ok();
    let Ok(metadata) = Metadata::decode(input) else {
        assert_eq!(summary, None);
        return false;
    };
    assert_eq!(etag, metadata.etag.unwrap_or_default());
    assert!(part_checksums == 0 || part_checksums == usize::from(etag.parts));
    let without_parts = Metadata {
        part_checksums: Default::default(),
        ..metadata.clone()
    };
    assert_eq!(summary, Some(without_parts));
    assert_eq!(Metadata::decode(&metadata.encode()).ok(), Some(metadata));
    true
}

/// Reads the input as a byte for a batch's kind, a byte for its number of keys, and its manifest, which must be encoded
/// again as the same bytes. Also reads it as outcomes, as a client does. Returns whether the manifest is valid.
pub fn batch(input: &[u8]) -> bool {
    let mut unread = input;
    while Outcome::decode(&mut unread).is_ok() {}

    let [kind, key_count, manifest @ ..] = input else {
        return false;
    };
    let kind = Kind::ALL[usize::from(*kind) % Kind::ALL.len()];
    let Ok((encoded_again, has_valid_tokens)) = encode_again(kind, *key_count, manifest) else {
        return false;
    };
    assert_eq!(encoded_again, manifest);
    has_valid_tokens
}

fn encode_again(kind: Kind, key_count: u8, manifest: &[u8]) -> Result<(Vec<u8>, bool), Malformed> {
    let (names, mut reader) = ManifestReader::begin(kind, manifest)?;
    let mut writer = ManifestWriter::begin(kind, &names);
    for _ in 0..key_count {
        let (entry, pieces) = reader.entry()?;
        assert!(pieces.iter().all(|piece| piece.bytes <= pieces.bytes()));
        writer.add(&entry, &pieces.iter().collect::<Vec<_>>());
    }
    reader.finish()?;
    Ok((writer.finish(), Memories::parse(&names).is_ok()))
}

/// Reads the input as a range, a date and an RDMA token. Returns whether it is any of those.
pub fn header_value(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else {
        return false;
    };
    let is_range = check_range(text);
    let is_date = check_date(text);
    let is_token = check_token(text);
    check_metadata_value(input);
    // A form's body is tried here too, since any text may be one. This must only not panic.
    let _ = form::fields_in(input, form::boundary_in(text).unwrap_or("b"));
    is_range || is_date || is_token
}

/// A value of user metadata is sent in ASCII, and is sent the same again after a client has written it back.
fn check_metadata_value(value: &[u8]) {
    let sent = encoded_words::encode(value);
    assert!(sent.is_ascii());
    let stored_again = encoded_words::decode(&sent).unwrap_or(sent.to_vec());
    assert_eq!(encoded_words::encode(&stored_again), sent);
}

/// A range is never empty, and lies inside its object.
fn check_range(text: &str) -> bool {
    let mut is_range = false;
    for size in [0, 1, 1000, u64::MAX] {
        let for_read = range::for_read(text, size).ok().flatten();
        let for_copy = range::for_copy(text, size).ok();
        for range in for_read.into_iter().chain(for_copy) {
            assert!(range.start < range.end && range.end <= size);
            is_range = true;
        }
    }
    is_range
}

/// A time that has been read can be written in both forms, and then reads back the same.
fn check_date(text: &str) -> bool {
    let Some(ms) = time::parse_amz_date(text).or_else(|| time::parse_http_date(text)) else {
        return false;
    };
    let expected = Some(ms.min(time::MS_MAX) / 1000 * 1000);
    assert_eq!(time::parse_amz_date(&time::amz_date(ms)), expected);
    assert_eq!(time::parse_http_date(&time::http_date(ms)), expected);
    true
}

/// A token or an endpoint that has been read can be written, and then reads back the same.
fn check_token(text: &str) -> bool {
    let token = Token::parse(text).ok();
    // Only a suffix can name a window that is too large for cuObject's own field, and no suffix is ever written.
    if let Some(token) = token.filter(|token| token.window.bytes <= u32::MAX.into()) {
        assert_eq!(Token::parse(&token.to_string()), Ok(token));
    }
    let dial_token = Token::parse_dial(text).ok();
    if let Some(token) = dial_token {
        assert_eq!(Token::parse_dial(&token.to_string()), Ok(token));
    }
    let endpoint = Endpoint::parse(text).ok();
    if let Some(endpoint) = endpoint {
        assert_eq!(Endpoint::parse(&endpoint.to_string()), Ok(endpoint));
    }
    token.is_some() || dial_token.is_some() || endpoint.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::checksum::{Algorithm, Checksum};
    use crate::protocol::metadata::{PartChecksums, RenameReceipt};

    const MUTANTS: usize = 5000;
    /// At least this many mutants must be accepted, and as many refused. Otherwise they test too little.
    const EACH_OUTCOME_MIN: usize = MUTANTS / 100;

    /// Checks that a parser accepts each sample, and keeps its properties on mutants of the samples.
    fn check_with_mutants(is_accepted: impl Fn(&[u8]) -> bool, samples: &[impl AsRef<[u8]>]) {
        let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
        for sample in &samples {
            assert!(is_accepted(sample), "{} is refused", sample.escape_ascii());
        }
        let mut random = fastrand::Rng::with_seed(5);
        let mut accepted = 0;
        for _ in 0..MUTANTS {
            let mut mutant = random.choice(&samples).unwrap().to_vec();
            for _ in 0..random.usize(1..4) {
                mutate(&mut random, &mut mutant, &samples);
            }
            accepted += usize::from(is_accepted(&mutant));
        }
        let refused = MUTANTS - accepted;
        assert!(accepted.min(refused) >= EACH_OUTCOME_MIN, "{accepted} were accepted");
    }

    /// Replaces up to three bytes with a random byte, or with a short piece of a sample.
    fn mutate(random: &mut fastrand::Rng, input: &mut Vec<u8>, samples: &[&[u8]]) {
        let replacement = if random.bool() {
            vec![random.u8(..)]
        } else {
            let donor = random.choice(samples).unwrap();
            let rest = &donor[random.usize(..donor.len())..];
            rest[..rest.len().min(random.usize(..6))].to_vec()
        };
        let start = random.usize(..=input.len());
        let end = input.len().min(start + random.usize(..4));
        input.splice(start..end, replacement);
    }

    #[test]
    fn request_heads() {
        let signed_in_a_header = "/b/k%20?uploads&a=b+c\n\
            host:b.example.test\n\
            x-amz-date:20260101T000000Z\n\
            x-amz-content-sha256:UNSIGNED-PAYLOAD\n\
            authorization:AWS4-HMAC-SHA256 Credential=key/20260101/r/s3/aws4_request, \
            SignedHeaders=host;x-amz-date, Signature=00";
        let presigned = "/b/k?X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=key/20260101/r/s3/aws4_request\
            &X-Amz-Date=20260101T000000Z&X-Amz-Expires=60&X-Amz-SignedHeaders=host&X-Amz-Signature=00\
            &x-amz-checksum-crc32=AAAA\n\
            host:localhost";
        let by_sigv2_in_a_header = "/b/k?uploadId=1&partNumber=2\n\
            date:Thu, 01 Jan 2026 00:00:00 GMT\n\
            x-amz-meta-a:b\n\
            authorization:AWS key:AAAA";
        let by_sigv2_presigned = "/k?AWSAccessKeyId=key&Expires=1767225660&Signature=AAAA&content-type=a&x-amz-acl=b\n\
            host:b.localhost";
        check_with_mutants(
            request_head,
            &[signed_in_a_header, presigned, by_sigv2_in_a_header, by_sigv2_presigned],
        );
    }

    #[test]
    fn batches() {
        let token = format!("shm:{:032x}:{:016x}:{:016x}", 1, 0, 4096);
        let memory = kantele_batch::MemoryName {
            is_dial: false,
            token: &token,
        };
        let entry = kantele_batch::Entry {
            key: b"key",
            offset: 7,
            etag: "e",
            checksum: Some(9),
        };
        let piece = kantele_batch::Piece {
            memory: 0,
            address: 512,
            bytes: u64::MAX,
        };
        let samples = Kind::ALL.map(|kind| {
            let mut writer = ManifestWriter::begin(kind, &[memory]);
            writer.add(&entry, &[piece, piece]);
            writer.add(&Default::default(), &[]);
            [vec![kind as u8, 2], writer.finish()].concat()
        });
        check_with_mutants(batch, &samples);
    }

    #[test]
    fn chunked_bodies() {
        let samples = [
            "5\r\nhello\r\nA;chunk-signature=00\r\n0123456789\r\n0\r\nx-amz-checksum-crc32:AAAAAA==\r\n\r\n",
            "0\r\n\r\n",
        ];
        check_with_mutants(chunked, &samples);
    }

    #[test]
    fn xml_documents() {
        // Any well-formed document is a manifest of no parts, a list of no keys or of no rules, and a bucket's plain
        // configuration.
        const LENIENT_KINDS: usize = 4;
        let lenient_only = [
            "<Delete><Object><Key>a&amp;&#xe9;</Key><Size>1</Size></Object><Quiet>true</Quiet></Delete>",
            "<?xml version='1.0'?><A xmlns='b'><Part><PartNumber>1</PartNumber><ETag><![CDATA[e]]></ETag></Part></A>",
        ];
        check_with_mutants(|input| xml(input) == LENIENT_KINDS, &lenient_only);

        let also_of_a_strict_kind = [
            "<!DOCTYPE a [<!ENTITY e 'x'>]><Tagging><TagSet><Tag><Key>e</Key><Value/></Tag></TagSet></Tagging>",
            "<P><AccessControlList><Grant><Grantee/><Permission>p</Permission></Grant></AccessControlList></P>",
        ];
        check_with_mutants(|input| xml(input) == LENIENT_KINDS + 1, &also_of_a_strict_kind);

        let with_its_own_entity = also_of_a_strict_kind[0].replace("<Key>e", "<Key>&e;");
        assert!(xml(with_its_own_entity.as_bytes()) <= LENIENT_KINDS);
        assert_eq!(xml(b"<a><b></a>"), 0);
    }

    #[test]
    fn stored_metadata() {
        let mut part_checksums = PartChecksums::default();
        part_checksums.push(b"1234");
        part_checksums.push(b"5678");
        let sample = Metadata {
            etag: Some(Etag {
                digest: [7; 16],
                parts: 2,
            }),
            checksum: Some(Checksum::parse(Algorithm::Crc32, "AAAAAA==").unwrap()),
            headers: vec![("content-type".into(), b"text/plain".to_vec())],
            tags: vec![("a".into(), "é".into())],
            part_checksums,
            owner: "one".into(),
            checksum_plan: Some((Algorithm::Sha1, true)),
            upload_id: Some(9),
            rename: Some(RenameReceipt {
                token: [1; 16],
                arguments: [2; 8],
            }),
        };
        assert_eq!(Metadata::decode(&sample.encode()).unwrap(), sample);
        check_with_mutants(metadata, &[sample.encode()]);
    }

    #[test]
    fn ranges_and_dates() {
        check_with_mutants(header_value, &["bytes=10-18446744073709551615", "bytes=-5"]);
        check_with_mutants(header_value, &["20261231T235959Z", "Sun, 06 Nov 1994 08:49:37 GMT"]);
    }

    #[test]
    fn tokens() {
        let samples = [
            "0000000000001000:00100000:00000001:0000:000011:1:00000000000000000000ffff7f000001",
            "00000000000000000000ffff7f000001:1000:00000001:0000000000001000:0000000000100000",
            "rc:00000000000000000000000000000001:0000000000001000:00100000:00000001",
            "shm:00000000000000000000000000000001:0000000000000000:0000000000001000",
            "011100000000000000000000000000ffff7f0000010000000000000000000000000000000000000000010000",
        ];
        check_with_mutants(header_value, &samples);
    }
}
