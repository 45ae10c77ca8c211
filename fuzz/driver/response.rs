//! Reading a response, and checking what must hold for every response.

use quick_xml::events::Event;

const HEADERS_MAX: usize = 512;

pub struct Response {
    pub status: u16,
    /// Names are in lower case.
    headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Response {
    /// Takes a response from the start of `received`, if all of one is there. It panics on anything that is not HTTP.
    pub fn take_from(received: &mut Vec<u8>, is_for_head: bool) -> Option<Self> {
        let (mut response, head_bytes) = Self::parse_head(received)?;
        let rest = &received[head_bytes..];
        let has_no_body = is_for_head || matches!(response.status, 100 | 204 | 304);
        let body_bytes = if has_no_body {
            0
        } else if response.header("transfer-encoding") == Some("chunked") {
            decode_chunks(rest, &mut response.body)?
        } else {
            let length = response.header("content-length").expect("a body has a length");
            let length = length.parse().expect("a length is a number");
            response.body = rest.get(..length)?.to_vec();
            length
        };
        received.drain(..head_bytes + body_bytes);
        Some(response)
    }

    /// Returns the response without its body, and the size of its head.
    fn parse_head(received: &[u8]) -> Option<(Self, usize)> {
        let mut slots = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut head = httparse::Response::new(&mut slots);
        let httparse::Status::Complete(head_bytes) = head.parse(received).expect("the answer is HTTP") else {
            return None;
        };
        let owned = |header: &httparse::Header| {
            let value = String::from_utf8_lossy(header.value).into_owned();
            (header.name.to_ascii_lowercase(), value)
        };
        let response = Self {
            status: head.code.expect("a complete head has a status"),
            headers: head.headers.iter().map(owned).collect(),
            body: Vec::new(),
        };
        Some((response, head_bytes))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(sent, _)| sent == name)?;
        Some(value)
    }

    /// The text of the first element with this name in the body.
    pub fn element(&self, name: &str) -> Option<&str> {
        let document = str::from_utf8(&self.body).ok()?;
        let (_, rest) = document.split_once(&format!("<{name}>"))?;
        let (text, _) = rest.split_once(&format!("</{name}>"))?;
        Some(text)
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Whether the request's RDMA token was declined. An upload has then stored nothing, although its status is 200.
    pub fn is_declined(&self) -> bool {
        self.header("x-kantele-rdma-declined").is_some()
    }

    /// Checks what must hold whatever the request was.
    pub fn check_form(&self, is_for_head: bool) {
        assert_ne!(self.status, 500, "{self}");
        if self.header("x-amz-request-id").is_none() {
            // Only the HTTP library answers without an id, to a head that it cannot read.
            assert!(matches!(self.status, 400 | 414 | 431), "{self}");
            return;
        }
        if is_for_head {
            return;
        }
        if self.status >= 400 {
            assert!(self.element("Code").is_some(), "an error has no code: {self}");
        }
        // No payload starts like this.
        if self.body.starts_with(b"<?xml") {
            assert!(is_one_element(&self.body), "the XML is not well-formed: {self}");
        }
    }
}

impl std::fmt::Display for Response {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let body = String::from_utf8_lossy(&self.body[..self.body.len().min(600)]);
        write!(formatter, "{} {:?} {body:?}", self.status, self.headers)
    }
}

/// Appends a chunked body's data to `body`, and returns the size of its encoding, if all of it is in `encoded`.
fn decode_chunks(encoded: &[u8], body: &mut Vec<u8>) -> Option<usize> {
    let mut position = 0;
    loop {
        let line = httparse::parse_chunk_size(&encoded[position..]).expect("a chunk starts with its size");
        let httparse::Status::Complete((line_bytes, data_bytes)) = line else {
            return None;
        };
        let data_start = position + line_bytes;
        position = data_start + kantele_runtime::to_usize(data_bytes) + "\r\n".len();
        let chunk = encoded.get(data_start..position)?;
        body.extend_from_slice(chunk.strip_suffix(b"\r\n").expect("a chunk ends its line"));
        if data_bytes == 0 {
            return Some(position);
        }
    }
}

/// Whether a document is UTF-8 with one root element, in which every tag is closed in order.
fn is_one_element(document: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(document) else {
        return false;
    };
    let mut reader = quick_xml::Reader::from_str(text);
    let mut depth = 0;
    let mut roots = 0;
    loop {
        match reader.read_event() {
            Ok(Event::Start(_)) => {
                roots += usize::from(depth == 0);
                depth += 1;
            }
            Ok(Event::End(_)) => depth -= 1,
            Ok(Event::Eof) => return depth == 0 && roots == 1,
            Ok(_) => {}
            Err(_) => return false,
        }
    }
}
