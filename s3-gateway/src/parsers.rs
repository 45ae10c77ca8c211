//! One entry point for each parser of client or disk bytes, with what must hold for any input.
//! The fuzzer drives them, and so does the seeded test below.

use bytes::Bytes;

use crate::UserConfig;
use crate::protocol::auth::{self, ChunkVerifier, Users};
use crate::protocol::metadata::{Etag, Metadata};
use crate::protocol::request::Request;
use crate::protocol::xml::{self, Xml};
use crate::protocol::{range, time};
use crate::transport::body::{Decoder, Expected};

/// A target, and then a header a line.
pub fn request_head(input: &[u8]) {
    let mut lines = input.split(|&byte| byte == b'\n');
    let mut builder = http::Request::put(lines.next().unwrap_or_default());
    for line in lines {
        let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':').unwrap_or(line.len()));
        builder = builder.header(name, value.get(1..).unwrap_or_default());
    }
    let Ok(Ok(mut request)) = builder
        .body(())
        .map(|request| Request::parse(request.into_parts().0, "example.test"))
    else {
        return;
    };
    assert!(request.key.len() <= 1024 && (request.key.is_empty() || !request.bucket.is_empty()));

    let mut users = Users::default();
    let user = UserConfig {
        name: "user".into(),
        access_key: "key".into(),
        secret_key: Some("unguessed".into()),
        secret_key_file: None,
    };
    users.add(user).expect("it is valid");
    let now_ms = time::parse_amz_date("20260101T000000Z").expect("it is valid");
    assert!(auth::verify(&request, &users, "", now_ms).is_err());
    let _ = (
        request.adopt_parameters_as_headers(),
        Expected::of(&request),
        crate::transport::window::Offer::of(&request, Some(0)),
    );
}

/// However the input is cut into frames, the outcome is the same. Without the key, no signed body passes.
pub fn chunked(input: &[u8]) {
    let decode = |frame_bytes, verifier| {
        let (mut decoder, mut output) = (Decoder::new(verifier, true), Vec::new());
        for mut frame in input.chunks(frame_bytes).map(Bytes::copy_from_slice) {
            while let Some(data) = decoder.decode(&mut frame).ok()? {
                output.extend_from_slice(&data);
            }
        }
        decoder.finish().ok().map(|()| (output, decoder.trailer))
    };
    assert_eq!(decode(usize::MAX, None), decode(3, None));
    assert_eq!(
        decode(
            usize::MAX,
            Some(ChunkVerifier::new("unguessed", "20260101T000000Z", "scope", "00"))
        ),
        None
    );
}

/// The input as a request's document, and as text that we write and must read back the same.
pub fn xml(input: &[u8]) {
    #[derive(serde::Deserialize)]
    struct Document {
        text: String,
    }
    crate::operations::parse_as_every_document(input);
    if let Some(text) = str::from_utf8(input).ok().filter(|text| xml::is_legal(text)) {
        let written = Xml::new("Document").field("text", text).finish();
        assert_eq!(
            xml::parse::<Document>(written.as_bytes()).expect("we wrote it").text,
            text
        );
    }
}

pub fn metadata(input: &[u8]) {
    Etag::of(input);
    if let Ok(metadata) = Metadata::decode(input) {
        assert_eq!(Metadata::decode(&metadata.encode()).ok(), Some(metadata));
    }
}

/// Ranges, dates and RDMA tokens.
pub fn header_value(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    for size in [0, 1, 1000, u64::MAX] {
        for range in [
            range::for_read(text, size).ok().flatten(),
            range::for_copy(text, size).ok(),
        ]
        .into_iter()
        .flatten()
        {
            assert!(range.start < range.end && range.end <= size);
        }
    }
    for ms in [time::parse_amz_date(text), time::parse_http_date(text)]
        .into_iter()
        .flatten()
    {
        assert!(time::parse_amz_date(&time::amz_date(ms)).is_some_and(|again| again <= ms));
    }
    use kantele_token::{Endpoint, Token};
    let _ = (Token::parse(text), Token::parse_dial(text), Endpoint::parse(text));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mutate(check: fn(&[u8]), samples: &[&[u8]]) {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..5000 {
            let mut input = random.choice(samples).unwrap().to_vec();
            for _ in 0..random.usize(..4) {
                let (at, donor) = (random.usize(..=input.len()), *random.choice(samples).unwrap());
                let inserted = if random.bool() {
                    vec![random.u8(..)]
                } else {
                    donor
                        .iter()
                        .copied()
                        .skip(random.usize(..donor.len()))
                        .take(random.usize(..6))
                        .collect()
                };
                input.splice(at..input.len().min(at + random.usize(..4)), inserted);
            }
            check(&input);
        }
    }

    #[test]
    fn request_heads() {
        let header = "/b/k%20?uploads&a=b+c\nhost:b.example.test\nx-amz-date:20260101T000000Z\nx-amz-content-sha256:UNSIGNED-PAYLOAD\n\
            authorization:AWS4-HMAC-SHA256 Credential=key/20260101/r/s3/aws4_request, SignedHeaders=host;x-amz-date, Signature=00";
        let presigned = "/b/k?X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=key/20260101/r/s3/aws4_request&X-Amz-Date=20260101T000000Z\
            &X-Amz-Expires=60&X-Amz-SignedHeaders=host&X-Amz-Signature=00&x-amz-checksum-crc32=AAAA\nhost:localhost";
        mutate(request_head, &[header.as_bytes(), presigned.as_bytes()]);
    }

    #[test]
    fn chunked_bodies() {
        mutate(
            chunked,
            &[
                b"5\r\nhello\r\nA;chunk-signature=00\r\n0123456789\r\n0\r\nx-amz-checksum-crc32:AAAAAA==\r\n\r\n",
                b"0\r\n\r\n",
            ],
        );
    }

    #[test]
    fn xml_documents() {
        mutate(
            xml,
            &[
                b"<Delete><Object><Key>a&amp;&#xe9;</Key><Size>1</Size></Object><Quiet>true</Quiet></Delete>",
                b"<?xml version='1.0'?><A xmlns='b'><Part><PartNumber>1</PartNumber><ETag><![CDATA[e]]></ETag></Part></A>",
                b"<!DOCTYPE a [<!ENTITY e 'x'>]><Tagging><TagSet><Tag><Key>&e;</Key><Value/></Tag></TagSet></Tagging>",
            ],
        );
    }

    #[test]
    fn stored_metadata() {
        let sample = Metadata {
            etag: Some(Etag {
                digest: [7; 16],
                parts: 2,
            }),
            headers: vec![("content-type".into(), b"text/plain".to_vec())],
            tags: vec![("a".into(), "é".into())],
            owner: "one".into(),
            upload_id: Some(9),
            ..Metadata::default()
        };
        assert_eq!(Metadata::decode(&sample.encode()).unwrap(), sample);
        mutate(metadata, &[&sample.encode()]);
    }

    #[test]
    fn header_values() {
        mutate(
            header_value,
            &[
                b"bytes=10-18446744073709551615",
                b"bytes=-5",
                b"20261231T235959Z",
                b"Sun, 06 Nov 1994 08:49:37 GMT",
            ],
        );
    }
}
