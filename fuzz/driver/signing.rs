//! From a draft to the bytes of a request: its addressing, its SigV4 signature and the framing of its body.

use std::collections::BTreeMap;

use hmac::{Hmac, KeyInit, Mac};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::Sha256;

use super::checksums::sha256_hex;
use super::choices::Choices;
use super::draft::Draft;
use super::values::{DOMAIN, REGION, SECRET};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');
/// A body is cut into no more chunks than this, to keep a run fast.
const CHUNKS_MAX: usize = 32;

/// How the signature covers the body.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PayloadMode {
    #[default]
    Unsigned,
    Hashed,
    SignedChunks,
    SignedChunksAndTrailer,
    UnsignedChunksAndTrailer,
}

impl PayloadMode {
    fn is_chunked(self) -> bool {
        !matches!(self, Self::Unsigned | Self::Hashed)
    }

    fn has_trailer(self) -> bool {
        matches!(self, Self::SignedChunksAndTrailer | Self::UnsignedChunksAndTrailer)
    }

    /// The value of `x-amz-content-sha256`.
    fn announcement(self, body: &[u8]) -> String {
        match self {
            Self::Unsigned => "UNSIGNED-PAYLOAD".into(),
            Self::Hashed => sha256_hex(body),
            Self::SignedChunks => "STREAMING-AWS4-HMAC-SHA256-PAYLOAD".into(),
            Self::SignedChunksAndTrailer => "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER".into(),
            Self::UnsignedChunksAndTrailer => "STREAMING-UNSIGNED-PAYLOAD-TRAILER".into(),
        }
    }
}

/// The ways of sending a request that do not change what it means.
#[derive(Default)]
pub struct Style {
    pub payload_mode: PayloadMode,
    pub is_presigned: bool,
    pub is_virtual_hosted: bool,
    pub uses_http_chunks: bool,
    expects_continue: bool,
    chunk_bytes: usize,
}

impl Style {
    pub fn choose(choices: &mut Choices, draft: &Draft) -> Self {
        let modes = [
            PayloadMode::Unsigned,
            PayloadMode::Hashed,
            PayloadMode::SignedChunks,
            PayloadMode::SignedChunksAndTrailer,
            PayloadMode::UnsignedChunksAndTrailer,
        ];
        let frames_body = !draft.body.is_empty() || choices.one_in(16);
        Self {
            payload_mode: choices.pick(if frames_body { &modes } else { &modes[..2] }),
            is_presigned: choices.one_in(6),
            is_virtual_hosted: !draft.bucket.is_empty() && choices.one_in(6),
            uses_http_chunks: frames_body && choices.one_in(4),
            expects_continue: choices.one_in(8),
            chunk_bytes: choices.pick(&[8192, 1, 7, 65_536, 70_000]),
        }
    }

    fn chunks<'a>(&self, data: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let chunk_bytes = self.chunk_bytes.max(data.len() / CHUNKS_MAX + 1);
        data.chunks(chunk_bytes)
    }
}

/// A request that has been signed. Changing it now breaks its signature, but not its HTTP framing.
pub struct SignedRequest {
    method: &'static str,
    /// The path and the query.
    target: String,
    pub headers: Vec<(String, Vec<u8>)>,
    /// In the `aws-chunked` encoding, if the payload mode asks for that.
    pub body: Vec<u8>,
}

impl SignedRequest {
    pub fn of(draft: &Draft, style: &Style) -> Self {
        let payload = style.payload_mode.announcement(&draft.body);
        let mut head = Head::of(draft, style, &payload);
        let mut signer = Signer::new();
        let target = if style.is_presigned {
            head.presign(&mut signer, draft, &payload)
        } else {
            head.sign(&mut signer, draft, &payload)
        };
        let body = if style.payload_mode.is_chunked() {
            aws_chunked(&mut signer, draft, style)
        } else {
            draft.body.clone()
        };
        Self {
            method: draft.method,
            target,
            headers: head.headers,
            body,
        }
    }

    pub fn to_http(&self, style: &Style) -> Vec<u8> {
        let mut bytes = format!("{} {} HTTP/1.1\r\n", self.method, self.target).into_bytes();
        for (name, value) in &self.headers {
            bytes.extend([name.as_bytes(), b": ", &on_one_line(value), b"\r\n"].concat());
        }
        if style.expects_continue {
            bytes.extend(b"expect: 100-continue\r\n");
        }
        if style.uses_http_chunks {
            bytes.extend(b"transfer-encoding: chunked\r\n\r\n");
            for chunk in style.chunks(&self.body).chain([&[][..]]) {
                bytes.extend(format!("{:x}\r\n", chunk.len()).as_bytes());
                bytes.extend(chunk);
                bytes.extend(b"\r\n");
            }
        } else {
            bytes.extend(format!("content-length: {}\r\n\r\n", self.body.len()).as_bytes());
            bytes.extend(&self.body);
        }
        bytes
    }
}

/// A line break in a header's value would start another header, or another request.
fn on_one_line(value: &[u8]) -> Vec<u8> {
    let without_break = |&byte: &u8| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte };
    value.iter().map(without_break).collect()
}

/// What a signature covers.
struct Head {
    /// With its escapes.
    path: String,
    parameters: Vec<(String, String)>,
    headers: Vec<(String, Vec<u8>)>,
}

impl Head {
    fn of(draft: &Draft, style: &Style, payload: &str) -> Self {
        let key = utf8_percent_encode(&draft.key, ESCAPED_IN_PATH);
        let (host, path) = match draft.bucket {
            "" => (DOMAIN.into(), "/".into()),
            bucket if style.is_virtual_hosted => (format!("{bucket}.{DOMAIN}"), format!("/{key}")),
            bucket => (DOMAIN.into(), format!("/{bucket}/{key}")),
        };
        let mut head = Self {
            path,
            parameters: draft.parameters.clone(),
            headers: draft.headers.clone(),
        };
        head.add_header("host", host);
        head.add_header("x-amz-content-sha256", payload);
        let announces_length = head.headers.iter().any(|(name, _)| name.ends_with("content-length"));
        if style.payload_mode.is_chunked() && !announces_length {
            head.add_header("content-encoding", "aws-chunked");
            head.add_header("x-amz-decoded-content-length", draft.body.len());
        }
        match &draft.checksum {
            Some(checksum) if style.payload_mode.has_trailer() => head.add_header("x-amz-trailer", checksum.header()),
            Some(checksum) => head.add_header(&checksum.header(), &checksum.base64),
            None => {}
        }
        head
    }

    fn add_header(&mut self, name: &str, value: impl ToString) {
        self.headers.push((name.into(), value.to_string().into_bytes()));
    }

    /// Signs in the `Authorization` header, and returns the request's path and query.
    fn sign(&mut self, signer: &mut Signer, draft: &Draft, payload: &str) -> String {
        self.add_header("x-amz-date", &signer.date);
        let signature = signer.sign(ALGORITHM, &self.canonical_hash(draft.method, payload));
        let credential = format!("{}/{}", draft.user, signer.scope);
        let names = self.header_names();
        let fields = format!("Credential={credential}, SignedHeaders={names}, Signature={signature}");
        self.add_header("authorization", format!("{ALGORITHM} {fields}"));
        format!("{}?{}", self.path, self.query())
    }

    /// Signs in the URL, into which it also moves the `x-amz-*` headers as SDKs do. Returns the path and the query.
    fn presign(&mut self, signer: &mut Signer, draft: &Draft, payload: &str) -> String {
        let moves = |(name, _): &mut (String, Vec<u8>)| name.starts_with("x-amz-") && name != "x-amz-content-sha256";
        for (name, value) in self.headers.extract_if(.., moves) {
            self.parameters.push((name, String::from_utf8_lossy(&value).into()));
        }
        let signature_parameters = [
            ("X-Amz-Algorithm", ALGORITHM.into()),
            ("X-Amz-Credential", format!("{}/{}", draft.user, signer.scope)),
            ("X-Amz-Date", signer.date.clone()),
            ("X-Amz-Expires", "3600".into()),
            ("X-Amz-SignedHeaders", self.header_names()),
        ];
        for (name, value) in signature_parameters {
            self.parameters.push((name.into(), value));
        }
        let signature = signer.sign(ALGORITHM, &self.canonical_hash(draft.method, payload));
        format!("{}?{}&X-Amz-Signature={signature}", self.path, self.query())
    }

    /// The parameters, escaped and sorted.
    fn query(&self) -> String {
        let escaped = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
        let parameters = self.parameters.iter();
        let mut pairs: Vec<_> = parameters
            .map(|(name, value)| [escaped(name), escaped(value)])
            .collect();
        pairs.sort();
        let pairs: Vec<_> = pairs.iter().map(|pair| pair.join("=")).collect();
        pairs.join("&")
    }

    /// The values of each header, with their white space made regular.
    fn canonical_headers(&self) -> BTreeMap<&str, Vec<Vec<u8>>> {
        let mut headers = BTreeMap::<_, Vec<_>>::new();
        for (name, value) in &self.headers {
            let words = value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
            let value = words.collect::<Vec<_>>().join(&b' ');
            headers.entry(name.as_str()).or_default().push(value);
        }
        headers
    }

    fn header_names(&self) -> String {
        self.canonical_headers().into_keys().collect::<Vec<_>>().join(";")
    }

    fn canonical_hash(&self, method: &str, payload: &str) -> String {
        let mut text = format!("{method}\n{}\n{}\n", self.path, self.query()).into_bytes();
        for (name, values) in self.canonical_headers() {
            text.extend([name.as_bytes(), b":", &values.join(&b','), b"\n"].concat());
        }
        text.extend(format!("\n{}\n{payload}", self.header_names()).as_bytes());
        sha256_hex(&text)
    }
}

/// Makes the chain of signatures of one request: that of its head, and then those of its chunks.
struct Signer {
    date: String,
    scope: String,
    key: Vec<u8>,
    last_signature: String,
}

impl Signer {
    fn new() -> Self {
        let date = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
        let scope = format!("{}/{REGION}/s3/aws4_request", &date[..8]);
        let mut key = format!("AWS4{SECRET}").into_bytes();
        for step in scope.split('/') {
            key = hmac(&key, step);
        }
        Self {
            date,
            scope,
            key,
            last_signature: String::new(),
        }
    }

    fn sign(&mut self, kind: &str, subject: &str) -> String {
        let text = format!("{kind}\n{}\n{}\n{subject}", self.date, self.scope);
        self.last_signature = hex::encode(hmac(&self.key, &text));
        self.last_signature.clone()
    }

    fn sign_chunk(&mut self, data: &[u8]) -> String {
        let subject = format!("{}\n{}\n{}", self.last_signature, sha256_hex(b""), sha256_hex(data));
        self.sign("AWS4-HMAC-SHA256-PAYLOAD", &subject)
    }

    fn sign_trailer(&mut self, line: &str) -> String {
        let hash = sha256_hex(format!("{line}\n").as_bytes());
        self.sign("AWS4-HMAC-SHA256-TRAILER", &format!("{}\n{hash}", self.last_signature))
    }
}

fn hmac(key: &[u8], text: &str) -> Vec<u8> {
    let hmac = Hmac::<Sha256>::new_from_slice(key).unwrap();
    hmac.chain_update(text).finalize().into_bytes().to_vec()
}

fn aws_chunked(signer: &mut Signer, draft: &Draft, style: &Style) -> Vec<u8> {
    let is_signed = style.payload_mode != PayloadMode::UnsignedChunksAndTrailer;
    let mut lines: Vec<Vec<u8>> = Vec::new();
    for chunk in style.chunks(&draft.body).chain([&[][..]]) {
        let mut size_line = format!("{:x}", chunk.len());
        if is_signed {
            size_line += &format!(";chunk-signature={}", signer.sign_chunk(chunk));
        }
        lines.push(size_line.into());
        if !chunk.is_empty() {
            lines.push(chunk.into());
        }
    }
    if let Some(checksum) = &draft.checksum
        && style.payload_mode.has_trailer()
    {
        let trailer = format!("{}:{}", checksum.header(), checksum.base64);
        lines.push(trailer.clone().into());
        if is_signed {
            lines.push(format!("x-amz-trailer-signature:{}", signer.sign_trailer(&trailer)).into());
        }
    }
    let mut body = lines.join(&b"\r\n"[..]);
    body.extend(b"\r\n\r\n");
    body
}
