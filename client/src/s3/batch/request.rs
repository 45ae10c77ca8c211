//! One batch request, and its outcomes.

use std::io::Read;

use http::Method;
use kantele_batch::limits::OUTCOME_BYTES_MAX;
use kantele_batch::{Done, Entry, Kind, ManifestWriter, MemoryName, Outcome, Piece, names};
use kantele_placement::names::{ANY_KEYS_PARAMETER, SHARD_PARAMETER};
use kantele_token::Peer;
use kantele_token::receipt::{self, Scope};
use sha2::{Digest, Sha256};

use super::rounds::BatchCall;
use crate::s3::error::Error;
use crate::s3::http::{S3Request, S3Response, with_retries};
use crate::s3::memory::{ChainReader, Span, WindowOffer, total_bytes};

const MALFORMED: Error = Error::Protocol("its outcomes are not those of the batch");

/// What a request says about one key.
pub struct Item<'a> {
    pub entry: Entry<'a>,
    /// None of them is empty.
    pub pieces: Vec<&'a Span<'a>>,
}

impl<'a> Item<'a> {
    pub fn new(entry: Entry<'a>, pieces: impl Iterator<Item = &'a Span<'a>>) -> Self {
        let pieces = pieces.filter(|piece| !piece.is_empty()).collect();
        Self { entry, pieces }
    }

    pub fn bytes(&self) -> u64 {
        total_bytes(self.pieces.iter().copied()) as u64
    }
}

pub struct BatchRequest<'a> {
    pub call: &'a BatchCall<'a>,
    pub kind: Kind,
    pub items: Vec<Item<'a>>,
}

/// The outcomes of a request, one for each of its keys.
pub struct Outcomes {
    encoded: Vec<u8>,
    count: usize,
}

impl Outcomes {
    /// For each key: what has been done, `None` if it is missing, or its error.
    pub fn decode(&self) -> Result<Vec<Result<Option<Done<'_>>, Error>>, Error> {
        let mut unread = &self.encoded[..];
        let mut decoded = Vec::with_capacity(self.count);
        for _ in 0..self.count {
            decoded.push(match Outcome::decode(&mut unread).map_err(|_| MALFORMED)? {
                Outcome::Done(done) => Ok(Some(done)),
                Outcome::Missing => Ok(None),
                Outcome::Failed { status, code, message } => Err(Error::Service {
                    status,
                    code: code.into(),
                    message: message.into(),
                }),
            });
        }
        if unread.is_empty() { Ok(decoded) } else { Err(MALFORMED) }
    }
}

impl<'a> BatchRequest<'a> {
    fn pieces(&self) -> impl Iterator<Item = &'a Span<'a>> {
        self.items.iter().flat_map(|item| item.pieces.iter().copied())
    }

    /// Gets every piece ready for the server, and returns one piece of each memory.
    pub fn prepare_windows(&self) -> Result<Vec<&'a Span<'a>>, Error> {
        let mut windows: Vec<&Span<'_>> = Vec::new();
        if !self.call.link.route.has_tokens() {
            return Ok(windows);
        }
        for piece in self.pieces() {
            piece.fault_in()?;
            if !windows.iter().any(|window| window.is_in_memory_of(piece)) {
                windows.push(piece);
            }
        }
        Ok(windows)
    }

    /// Sends the request once, with an offer for each of [the windows](Self::prepare_windows).
    pub fn send_with_tokens(
        &self,
        windows: &[&Span<'_>],
        offers: &[WindowOffer],
        check: Option<Scope>,
    ) -> Result<Outcomes, Error> {
        let tokens: Vec<String> = offers.iter().map(|offer| offer.token.to_string()).collect();
        let mut names = Vec::new();
        for (offer, token) in offers.iter().zip(&tokens) {
            let is_dial = matches!(offer.token.peer, Peer::Dial(_));
            names.push(MemoryName { is_dial, token });
        }
        let place = |piece: &Span<'_>| {
            let memory = windows.iter().position(|window| window.is_in_memory_of(piece));
            let memory = memory.expect("each memory has a window");
            Piece {
                memory: memory.try_into().expect("a round has few memories"),
                address: offers[memory].address_of_start + piece.offset() as u64,
                bytes: piece.len() as u64,
            }
        };

        let mut manifest = ManifestWriter::begin(self.kind, &names);
        let mut pieces = Vec::new();
        for item in &self.items {
            pieces.clear();
            pieces.extend(item.pieces.iter().map(|&piece| place(piece)));
            // Each piece costs the server a transfer.
            pieces.dedup_by(|next, last| {
                let follows = next.memory == last.memory && next.address == last.address + last.bytes;
                if follows {
                    last.bytes += next.bytes;
                }
                follows
            });
            manifest.add(&item.entry, &pieces);
        }
        let manifest = manifest.finish();
        let head = self
            .head(&manifest)
            .optional_header(receipt::REQUEST_HEADER, check.map(Scope::name));
        let mut response = self.call.link.http.send_once(&head, &manifest)?;
        let outcomes = self.read_outcomes(&mut response)?;
        response.finish()?;
        Ok(outcomes)
    }

    /// Sends the request once, with no tokens. The values of a get are in the rest of the response.
    pub fn send_with_bodies<'h>(&self, call: &BatchCall<'h>) -> Result<(Outcomes, S3Response<'h>), Error> {
        let mut manifest = ManifestWriter::begin(self.kind, &[]);
        for item in &self.items {
            let whole = Piece {
                bytes: item.bytes(),
                ..Piece::default()
            };
            manifest.add(&item.entry, &[whole]);
        }
        let manifest = manifest.finish();
        let head = self.head(&manifest);
        let http = &call.link.http;
        let mut response = if self.kind == Kind::Put {
            let bytes = manifest.len() + total_bytes(self.pieces());
            let mut body = manifest.chain(ChainReader::new(self.pieces()));
            let sent = http.stream_once(&head, bytes, &mut body);
            if sent.is_err() {
                // To the HTTP library, a body that cannot be read is a broken connection.
                self.pieces().try_for_each(|piece| piece.memory().check_is_whole())?;
            }
            sent?
        } else {
            http.send_once(&head, &manifest)?
        };
        Ok((self.read_outcomes(&mut response)?, response))
    }

    fn head(&self, manifest: &[u8]) -> S3Request {
        let mut request = S3Request::new(Method::POST, self.call.bucket, "");
        if let Some(shard) = self.call.shard {
            request = request.parameter(SHARD_PARAMETER, shard.name);
            if shard.takes_any_keys {
                request = request.parameter(ANY_KEYS_PARAMETER, "true");
            }
        }
        request
            .parameter(names::KIND, self.kind.name())
            .parameter(names::KEYS, &self.items.len().to_string())
            .parameter(names::MANIFEST_BYTES, &manifest.len().to_string())
            .parameter(names::MANIFEST_SHA256, &hex::encode(Sha256::digest(manifest)))
    }

    fn read_outcomes(&self, response: &mut S3Response<'_>) -> Result<Outcomes, Error> {
        let count = self.items.len();
        let bytes = response.header(names::OUTCOME_BYTES).and_then(|text| text.parse().ok());
        let bytes = bytes.filter(|&bytes| bytes <= count * OUTCOME_BYTES_MAX);
        let mut encoded = vec![0; bytes.ok_or(MALFORMED)?];
        response.read_exact(&mut encoded)?;
        Ok(Outcomes { encoded, count })
    }

    /// Sends a request whose response has only outcomes, with no tokens, and again after a transient failure.
    pub fn call_with_bodies(&self) -> Result<Outcomes, Error> {
        with_retries(|| {
            let (outcomes, mut response) = self.send_with_bodies(self.call)?;
            response.finish()?;
            Ok(outcomes)
        })
    }
}
