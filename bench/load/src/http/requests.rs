//! The requests of a run, one after another.

use std::ops::Range;

use super::signer::Signer;
use super::traffic::{Traffic, Work};

/// Each body is cut from the same random bytes, one byte further on than the last, and so many times before it starts
/// over. So no two bodies have a block in common, for a server that deduplicates aligned blocks of this size.
const BODY_SHIFTS: usize = 1 << 20;
/// Multiplying by an odd number gives every counter a key of its own, far from the last one.
const SCRAMBLER: u64 = 0x9E37_79B9_7F4A_7C15;

/// One request. A connection keeps it, so that the next one needs no allocation.
#[derive(Default)]
pub struct Request {
    pub head: Vec<u8>,
    /// Its body's place in [`Requests::body_bytes`].
    pub body: Range<usize>,
    pub answer_body_bytes: usize,
}

/// Writes the heads of one kind of request.
struct HeadWriter {
    method: &'static str,
    /// What follows the path, up to the signature's headers.
    after_path: String,
    signer: Option<Signer>,
}

impl HeadWriter {
    fn new(traffic: &Traffic) -> Self {
        let host = traffic.address.to_string();
        let mut after_path = format!(" HTTP/1.1\r\nhost: {host}\r\n");
        let mut method = "GET";
        if traffic.work != Work::Get {
            method = "PUT";
            after_path += &format!("content-length: {}\r\n", traffic.size);
        }
        let keys = traffic.access_key.as_ref().zip(traffic.secret_key.as_ref());
        Self {
            method,
            after_path,
            signer: keys.map(|(access_key, secret_key)| Signer::new(&host, access_key, secret_key)),
        }
    }

    fn append(&self, path: &str, head: &mut Vec<u8>) {
        for part in [self.method, " ", path, &self.after_path] {
            head.extend(part.as_bytes());
        }
        if let Some(signer) = &self.signer {
            signer.append_headers(self.method, path, head);
        }
        head.extend(b"\r\n");
    }
}

pub struct Requests<'a> {
    traffic: &'a Traffic,
    writer: HeadWriter,
    /// The heads for the numbered keys, signed beforehand.
    numbered_heads: Vec<Vec<u8>>,
    pub body_bytes: Vec<u8>,
    /// Sets this run's new keys apart from those of other runs.
    first_counter: u64,
    made: usize,
}

impl<'a> Requests<'a> {
    pub fn new(traffic: &'a Traffic) -> Self {
        let writer = HeadWriter::new(traffic);
        let mut numbered_heads = Vec::new();
        if traffic.work != Work::Put {
            numbered_heads.resize(traffic.keys.get(), Vec::new());
        }
        for (number, head) in numbered_heads.iter_mut().enumerate() {
            writer.append(&format!("{}{number}", traffic.prefix), head);
        }
        let mut body_bytes = Vec::new();
        if traffic.work != Work::Get {
            body_bytes.resize(traffic.size + BODY_SHIFTS, 0);
            fastrand::fill(&mut body_bytes);
        }
        Self {
            traffic,
            writer,
            numbered_heads,
            body_bytes,
            first_counter: fastrand::u64(..),
            made: 0,
        }
    }

    /// Whether the run may make another request.
    pub fn has_more(&self) -> bool {
        let is_filled = self.traffic.work == Work::Fill && self.made == self.traffic.keys.get();
        !is_filled && self.traffic.requests_max != Some(self.made)
    }

    /// Turns `request` into the next one.
    pub fn make_next(&mut self, request: &mut Request) {
        request.head.clear();
        if self.traffic.work == Work::Put {
            let counter = self.first_counter.wrapping_add(self.made as u64);
            let path = format!("{}{:016x}", self.traffic.prefix, counter.wrapping_mul(SCRAMBLER));
            self.writer.append(&path, &mut request.head);
        } else {
            request.head.extend(&self.numbered_heads[self.made % self.traffic.keys]);
        }
        if self.traffic.work == Work::Get {
            request.answer_body_bytes = self.traffic.size;
        } else {
            let shift = self.made % BODY_SHIFTS;
            request.body = shift..shift + self.traffic.size;
        }
        self.made += 1;
    }
}
