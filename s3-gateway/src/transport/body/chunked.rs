//! The `aws-chunked` encoding: `SIZE[;chunk-signature=SIGNATURE]\r\nDATA\r\n`, ending in an empty chunk and trailers.

use bytes::{Buf, Bytes};
use sha2::{Digest, Sha256};

use crate::protocol::auth::ChunkVerifier;
use crate::protocol::error::{Code, Result};

const LINE_BYTES_MAX: usize = 256;
/// A checksum, a signature, and the empty lines that clients put around them.
const TRAILER_LINES_MAX: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Header,
    Data(u64),
    EndOfData,
    /// With the number of lines so far.
    Trailers(usize),
}

pub struct Decoder {
    state: State,
    line: Vec<u8>,
    verifier: Option<Box<ChunkVerifier>>,
    /// Of the current chunk, or of the trailers.
    hash: Sha256,
    signature: String,
    allows_trailer: bool,
    trailer_is_signed: bool,
    /// Its name in lower case, and its value.
    pub trailer: Option<(String, String)>,
}

fn malformed<T>() -> Result<T> {
    Code::IncompleteBody.fail("The aws-chunked framing of the body is malformed")
}

impl Decoder {
    pub fn new(verifier: Option<Box<ChunkVerifier>>, allows_trailer: bool) -> Self {
        let (line, hash, signature) = Default::default();
        Self {
            state: State::Header,
            line,
            verifier,
            hash,
            signature,
            allows_trailer,
            trailer_is_signed: false,
            trailer: None,
        }
    }

    /// Takes from the input until it has data to return or the input is empty. Data is returned before its chunk's
    /// signature has been seen to match, so nothing may be committed until [`Decoder::finish`] has passed.
    pub fn decode(&mut self, input: &mut Bytes) -> Result<Option<Bytes>> {
        while !input.is_empty() {
            if let State::Data(missing) = self.state {
                let data = input.split_to(input.len().min(kantele_runtime::to_usize(missing)));
                if self.verifier.is_some() {
                    self.hash.update(&data);
                }
                self.state = if missing == data.len() as u64 {
                    State::EndOfData
                } else {
                    State::Data(missing - data.len() as u64)
                };
                return Ok(Some(data));
            }
            match input.get_u8() {
                b'\n' => self.end_line()?,
                byte if self.line.len() < LINE_BYTES_MAX => self.line.push(byte),
                _ => return malformed(),
            }
        }
        Ok(None)
    }

    pub fn finish(&mut self) -> Result<()> {
        if !matches!(self.state, State::Trailers(_)) {
            return Code::IncompleteBody.fail("The body ended before its last chunk");
        } else if !self.line.is_empty() {
            self.end_line()?;
        }
        let unsigned = self.verifier.is_some() && self.trailer.is_some() && !self.trailer_is_signed;
        if unsigned {
            Code::SignatureDoesNotMatch.fail("The trailer is not signed")
        } else {
            Ok(())
        }
    }

    fn end_line(&mut self) -> Result<()> {
        let Ok(line) = String::from_utf8(std::mem::take(&mut self.line)) else {
            return malformed();
        };
        self.state = match (self.state, line.trim_end_matches('\r')) {
            (State::Header, line) => {
                let (size, extension) = line.split_once(';').unwrap_or((line, ""));
                extension
                    .strip_prefix("chunk-signature=")
                    .unwrap_or_default()
                    .clone_into(&mut self.signature);
                match u64::from_str_radix(size, 16) {
                    Ok(0) => self.verify_chunk().map(|()| State::Trailers(0))?,
                    Ok(size) => State::Data(size),
                    Err(_) => return malformed(),
                }
            }
            (State::EndOfData, "") => self.verify_chunk().map(|()| State::Header)?,
            (State::Trailers(lines @ ..TRAILER_LINES_MAX), line) => {
                self.trailer_line(line).map(|()| State::Trailers(lines + 1))?
            }
            _ => return malformed(),
        };
        Ok(())
    }

    fn verify_chunk(&mut self) -> Result<()> {
        self.verifier.as_mut().map_or(Ok(()), |verifier| {
            verifier.chunk(&self.hash.finalize_reset(), &self.signature)
        })
    }

    fn trailer_line(&mut self, line: &str) -> Result<()> {
        if line.is_empty() {
            return Ok(());
        }
        let field = line
            .split_once(':')
            .map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim()));
        match (
            field.filter(|_| self.allows_trailer && !self.trailer_is_signed),
            &mut self.verifier,
        ) {
            (Some((name, value)), Some(verifier)) if name == "x-amz-trailer-signature" => {
                verifier.trailer(&self.hash.finalize_reset(), value)?;
                self.trailer_is_signed = true;
            }
            (Some((name, value)), _) if self.trailer.is_none() => {
                self.hash.update(format!("{name}:{value}\n"));
                self.trailer = Some((name, value.into()));
            }
            _ => {
                return Code::MalformedTrailerError
                    .fail("The body has a trailer that is malformed or was not announced");
            }
        }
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
            let (mut decoder, mut bytes) = (Decoder::new(Some(verifier), false), 0);
            let mut input = Bytes::from(order.iter().map(|&index| chunks[index].as_str()).collect::<String>());
            while let Some(data) = decoder.decode(&mut input)? {
                bytes += data.len();
            }
            decoder.finish().map(|()| bytes)
        };
        assert_eq!(decode(&[0, 1, 2]).unwrap(), 66560);
        assert_eq!(decode(&[0, 1]).unwrap_err().code, Code::IncompleteBody);
        assert_eq!(decode(&[0, 2]).unwrap_err().code, Code::SignatureDoesNotMatch);
        assert_eq!(decode(&[1, 0, 2]).unwrap_err().code, Code::SignatureDoesNotMatch);
    }
}
