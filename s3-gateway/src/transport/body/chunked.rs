//! The `aws-chunked` encoding: `SIZE[;chunk-signature=SIGNATURE]\r\nDATA\r\n`, ending in an empty chunk and trailers.
//!
//! Invariants:
//! - The decoder keeps at most one line of [`LINE_BYTES_MAX`], however its input is cut into frames.
//! - In a signed body, a chunk's signature has matched before the next chunk's header is read.

use bytes::{Buf, Bytes};
use kantele_runtime::to_usize;
use sha2::{Digest, Sha256};

use crate::protocol::auth::ChunkVerifier;
use crate::protocol::error::{Code, Result};

const LINE_BYTES_MAX: usize = 256;
/// Room for a checksum, a signature, and the empty lines that clients put around them.
const TRAILER_LINES_MAX: usize = 8;

/// A header that follows the body.
#[derive(Debug, PartialEq, Eq)]
pub struct Trailer {
    /// The name, in lower case.
    pub name: String,
    pub value: String,
}

/// What the decoder expects next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    ChunkHeader,
    Data {
        missing_bytes: u64,
    },
    /// The line break behind a chunk's data.
    EndOfData,
    Trailers {
        lines_seen: usize,
    },
}

pub struct Decoder {
    state: State,
    /// The start of a line whose end has not arrived.
    line: Vec<u8>,
    /// Present if the chunks are signed.
    verifier: Option<Box<ChunkVerifier>>,
    /// The hash of the current chunk, or of the trailers.
    hash: Sha256,
    /// The signature that the current chunk's header gave.
    signature: String,
    allows_trailer: bool,
    trailer_is_signed: bool,
    pub trailer: Option<Trailer>,
}

fn malformed<T>() -> Result<T> {
    Code::IncompleteBody.fail("The aws-chunked framing of the body is malformed")
}

fn bad_trailer<T>() -> Result<T> {
    Code::MalformedTrailerError.fail("The body has a trailer that is malformed or was not announced")
}

impl Decoder {
    pub fn new(verifier: Option<Box<ChunkVerifier>>, allows_trailer: bool) -> Self {
        Self {
            state: State::ChunkHeader,
            line: Vec::new(),
            verifier,
            hash: Sha256::new(),
            signature: String::new(),
            allows_trailer,
            trailer_is_signed: false,
            trailer: None,
        }
    }

    /// Takes from the input until it has data to return or the input is empty. Data is returned before its chunk's
    /// signature has been seen to match, so nothing may be committed until [`Decoder::finish`] has passed.
    pub fn decode(&mut self, input: &mut Bytes) -> Result<Option<Bytes>> {
        while !input.is_empty() {
            if let State::Data { missing_bytes } = self.state {
                return Ok(Some(self.take_data(input, missing_bytes)));
            }
            match input.get_u8() {
                b'\n' => self.end_line()?,
                byte if self.line.len() < LINE_BYTES_MAX => self.line.push(byte),
                _ => return malformed(),
            }
        }
        Ok(None)
    }

    /// Checks that the body may end here.
    pub fn finish(&mut self) -> Result<()> {
        if !matches!(self.state, State::Trailers { .. }) {
            return Code::IncompleteBody.fail("The body ended before its last chunk");
        }
        if !self.line.is_empty() {
            self.end_line()?;
        }
        let needs_signature = self.verifier.is_some() && self.trailer.is_some();
        if needs_signature && !self.trailer_is_signed {
            return Code::SignatureDoesNotMatch.fail("The trailer is not signed");
        }
        Ok(())
    }

    fn take_data(&mut self, input: &mut Bytes, missing_bytes: u64) -> Bytes {
        debug_assert!(missing_bytes > 0);
        let data = input.split_to(input.len().min(to_usize(missing_bytes)));
        if self.verifier.is_some() {
            self.hash.update(&data);
        }
        self.state = match missing_bytes - data.len() as u64 {
            0 => State::EndOfData,
            missing_bytes => State::Data { missing_bytes },
        };
        data
    }

    fn end_line(&mut self) -> Result<()> {
        let Ok(line) = String::from_utf8(std::mem::take(&mut self.line)) else {
            return malformed();
        };
        let line = line.trim_end_matches('\r');
        self.state = match self.state {
            State::ChunkHeader => self.begin_chunk(line)?,
            State::EndOfData if line.is_empty() => {
                self.verify_chunk()?;
                State::ChunkHeader
            }
            State::Trailers { lines_seen } if lines_seen < TRAILER_LINES_MAX => {
                self.read_trailer(line)?;
                State::Trailers {
                    lines_seen: lines_seen + 1,
                }
            }
            _ => return malformed(),
        };
        Ok(())
    }

    /// Reads a chunk's header, and returns what follows it.
    fn begin_chunk(&mut self, header: &str) -> Result<State> {
        let (size, extension) = header.split_once(';').unwrap_or((header, ""));
        let signature = extension.strip_prefix("chunk-signature=").unwrap_or_default();
        signature.clone_into(&mut self.signature);
        match u64::from_str_radix(size, 16) {
            Ok(0) => {
                self.verify_chunk()?;
                Ok(State::Trailers { lines_seen: 0 })
            }
            Ok(missing_bytes) => Ok(State::Data { missing_bytes }),
            Err(_) => malformed(),
        }
    }

    fn verify_chunk(&mut self) -> Result<()> {
        match &mut self.verifier {
            Some(verifier) => verifier.chunk(&self.hash.finalize_reset(), &self.signature),
            None => Ok(()),
        }
    }

    /// Reads one line behind the last chunk. There may be one trailer, and then its signature.
    fn read_trailer(&mut self, line: &str) -> Result<()> {
        if line.is_empty() {
            return Ok(());
        }
        if !self.allows_trailer || self.trailer_is_signed {
            return bad_trailer();
        }
        let Some((name, value)) = line.split_once(':') else {
            return bad_trailer();
        };
        let name = name.trim().to_ascii_lowercase();
        let value = value.trim();

        if let Some(verifier) = &mut self.verifier
            && name == "x-amz-trailer-signature"
        {
            verifier.trailer(&self.hash.finalize_reset(), value)?;
            self.trailer_is_signed = true;
            return Ok(());
        }
        if self.trailer.is_some() {
            return bad_trailer();
        }
        self.hash.update(format!("{name}:{value}\n"));
        self.trailer = Some(Trailer {
            name,
            value: value.into(),
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The example of AWS's "Signature Calculations for the Authorization Header: Transferring Payload in Multiple Chunks".
    #[test]
    fn the_published_example_verifies_whole_and_in_order_only() {
        let chunks = [
            (
                65536,
                "ad80c730a21e5b8d04586a2213dd63b9a0e99e0e2307b0ade35a65485a288648",
            ),
            (1024, "0055627c9e194cb4542bae2aa5492e3c1575bbb81b612b7d234b86a503ef5497"),
            (0, "b6c6ea8a5354eaf15b3cb7646744f4275b71ea724fed81ceb9323e279d449df9"),
        ]
        .map(|(size, signature)| format!("{size:x};chunk-signature={signature}\r\n{}\r\n", "a".repeat(size)));
        let decode = |order: &[usize]| -> Result<usize> {
            let verifier = ChunkVerifier::new(
                "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
                "20130524T000000Z",
                "20130524/us-east-1/s3/aws4_request",
                "4f232c4386841ef735655705268965c44a0e4690baa4adea153f7db9fa80a0a9",
            );
            let mut decoder = Decoder::new(Some(verifier), false);
            let body: String = order.iter().map(|&index| chunks[index].as_str()).collect();
            let mut input = Bytes::from(body);
            let mut bytes = 0;
            while let Some(data) = decoder.decode(&mut input)? {
                bytes += data.len();
            }
            decoder.finish()?;
            Ok(bytes)
        };
        assert_eq!(decode(&[0, 1, 2]).unwrap(), 66560);
        assert_eq!(decode(&[0, 1]).unwrap_err().code, Code::IncompleteBody);
        assert_eq!(decode(&[0, 2]).unwrap_err().code, Code::SignatureDoesNotMatch);
        assert_eq!(decode(&[1, 0, 2]).unwrap_err().code, Code::SignatureDoesNotMatch);
    }
}
