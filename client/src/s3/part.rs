//! One request's payload: by token where the client's route has one, and else in the body.
#![expect(unsafe_code)]

use std::ops::Range;

use base64::Engine;
use kantele_rdma::receipt::{self, Receipt, Scope};
use kantele_rdma::to_usize;
use kantele_rdma::token::{self, Peer};

use super::http::{Request, Response, with_retries};
use super::memory::Offer;
use super::route::Route;
use super::{Error, Memory};

pub const CHECKSUM_HEADER: &str = "x-amz-checksum-crc64nvme";
const NOT_ARRIVED: &str = "the bytes that the server sent by RDMA did not arrive; compare the MTUs of both ends";
/// GPU memory is hashed through a copy of this size.
const GPU_SLICE_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Moved {
    pub bytes: usize,
    pub etag: String,
    pub checksum: Option<String>,
    /// The object's size, for a download.
    pub total: u64,
    pub fallback: Option<String>,
    pub unchecked_bytes: u64,
}

enum Attempt<'a> {
    Moved(Response<'a>, usize),
    /// With the reason, and for a download perhaps the data in a body.
    Declined(Option<String>, Option<Response<'a>>),
}

fn confirmed_bytes(response: &Response<'_>, peer: Peer, offered: usize) -> Option<usize> {
    if let Peer::Dial(_) = peer {
        let (status, count) = response.header(token::DIAL_REPLY)?.split_once(':')?;
        return usize::from_str_radix(count, 16)
            .ok()
            .filter(|_| status.starts_with('2'));
    }
    response.header(token::REPLY).filter(|status| status.starts_with('2'))?;
    response
        .header(token::BYTES_MOVED)
        .map_or(Some(offered), |count| count.parse().ok())
}

/// Of the `bytes` that were confirmed. Other servers send no digest.
fn checked_bytes(response: &Response<'_>, check: Option<Scope>, bytes: u64) -> u64 {
    match (check, response.header(receipt::RESPONSE_HEADER)) {
        (Some(scope), Some(_)) => scope.spans(bytes).into_iter().map(|span| span.end - span.start).sum(),
        _ => 0,
    }
}

/// A range of memory that one request has to itself.
pub struct Part<'a> {
    memory: &'a Memory,
    range: Range<usize>,
}

impl<'a> Part<'a> {
    /// # Safety
    /// If the part is downloaded into, nothing else uses that range meanwhile. Otherwise nothing writes to it.
    pub unsafe fn new(memory: &'a Memory, range: Range<usize>) -> Self {
        Self { memory, range }
    }

    pub fn of(memory: &'a mut Memory, bytes: usize) -> Self {
        Self {
            memory,
            range: 0..bytes,
        }
    }

    /// The digest of the part's first `bytes`, as they are in memory now. Only for a part that is downloaded into.
    fn digest(&self, scope: Scope, bytes: usize) -> Result<String, Error> {
        let mut receipt = Receipt::new(scope, bytes as u64);
        let Some(gpu) = self.memory.gpu() else {
            // SAFETY: a part that is downloaded into has its range alone.
            let on_host = unsafe { self.memory.span_mut(self.range.clone()) }.expect("it is on the host");
            receipt.add(0, on_host);
            return Ok(receipt.finish());
        };
        let mut copy = Vec::new();
        for span in scope.spans(bytes as u64) {
            for offset in span.clone().step_by(GPU_SLICE_BYTES) {
                copy.resize(to_usize(span.end - offset).min(GPU_SLICE_BYTES), 0);
                gpu.read(self.range.start + to_usize(offset), &mut copy)?;
                receipt.add(offset, &copy);
            }
        }
        Ok(receipt.finish())
    }

    /// Whether the memory differs from what the server says that it sent.
    fn lacks_bytes(&self, response: &Response<'_>, check: Option<Scope>, bytes: usize) -> Result<bool, Error> {
        let (Some(scope), Some(sent)) = (check, response.header(receipt::RESPONSE_HEADER)) else {
            return Ok(false);
        };
        Ok(self.digest(scope, bytes.min(self.range.len()))? != sent)
    }

    fn offer_once(&self, request: &Request, check: Option<Scope>) -> Result<Attempt<'a>, Error> {
        let client = &self.memory.client;
        let Offer {
            token,
            pairing,
            generation,
        } = match self.memory.offer(&self.range) {
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => return Ok(Attempt::Declined(Some(error.to_string()), None)),
            Ok(offer) => offer,
        };
        let request = request.clone().header(token.header(), token);
        let request = request.optional(receipt::REQUEST_HEADER, check.map(Scope::name));
        let declined = match client.http.send(&request, &[]) {
            Ok(response) => match confirmed_bytes(&response, token.peer, self.range.len()) {
                Some(bytes) if self.lacks_bytes(&response, check, bytes)? => {
                    // Whatever is still under way must not land later.
                    self.memory.revoke(generation);
                    Attempt::Declined(Some(NOT_ARRIVED.into()), None)
                }
                Some(bytes) => {
                    if let (Route::Rdma(adapter), Some(pairing)) = (&client.route, pairing) {
                        adapter.keep(pairing);
                    }
                    return Ok(Attempt::Moved(response, bytes));
                }
                None => {
                    let reason = response
                        .header(token::DECLINE_REASON)
                        .unwrap_or("the server declined the token");
                    Attempt::Declined(Some(reason.into()), Some(response))
                }
            },
            Err(Error::Service {
                status: 501, message, ..
            }) => Attempt::Declined(Some(message), None),
            Err(error) => {
                // A proxy's answer says nothing of what the server behind it is doing.
                if matches!(
                    error,
                    Error::Unanswered { .. } | Error::Service { status: 502..=504, .. }
                ) {
                    self.memory.revoke(generation);
                }
                return Err(error);
            }
        };
        pairing.into_iter().for_each(|pairing| pairing.disconnect(&client.http));
        // A server that has restarted has forgotten its sessions.
        match (&client.route, token.peer) {
            (Route::Rdma(adapter), _) => drop(adapter.take_pairings()),
            (_, Peer::Shared(_)) => self.memory.revoke(generation),
            _ => {}
        }
        Ok(declined)
    }

    fn offer(&self, request: &Request, check: Option<Scope>) -> Result<Attempt<'a>, Error> {
        let client = &self.memory.client;
        let has_session = matches!(
            client.route.transport(),
            super::Transport::Shim | super::Transport::SharedMemory
        );
        let attempt = || match self.offer_once(request, check)? {
            // A new session may cure a decline. Bytes that were lost are to be reported.
            Attempt::Declined(reason, _) if has_session && reason.as_deref() != Some(NOT_ARRIVED) => {
                self.offer_once(request, check)
            }
            attempt => Ok(attempt),
        };
        let outcome = match &client.route {
            Route::Http(reason) => return Ok(Attempt::Declined(reason.clone(), None)),
            _ if self.range.is_empty() => return Ok(Attempt::Declined(None, None)),
            _ => with_retries(attempt),
        };
        match (outcome, client.config.allows_fallback) {
            (Ok(Attempt::Declined(reason, _)), false) => Err(Error::Declined(reason.unwrap_or_default())),
            (Err(Error::Service { code, message, .. }), true) if code == "RDMATransferFailed" => {
                Ok(Attempt::Declined(Some(message), None))
            }
            (outcome, _) => outcome,
        }
    }

    pub fn upload(&self, request: Request, with_checksum: bool) -> Result<Moved, Error> {
        let on_host = self.memory.as_slice().map(|bytes| &bytes[self.range.clone()]);
        let checksum = on_host.filter(|_| with_checksum).map(|bytes| {
            let crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, bytes);
            base64::prelude::BASE64_STANDARD.encode(crc.to_be_bytes())
        });
        let request = request.optional(CHECKSUM_HEADER, checksum.as_ref());
        let (response, fallback) = match self.offer(&request, None)? {
            Attempt::Moved(response, bytes) if bytes == self.range.len() => (response, None),
            Attempt::Moved(..) => return Err(Error::Protocol("it stored another number of bytes than it was given")),
            Attempt::Declined(reason, _) => {
                let mut copy = vec![0; if on_host.is_some() { 0 } else { self.range.len() }];
                self.memory.read(self.range.start, &mut copy)?;
                (
                    with_retries(|| self.memory.client.http.send(&request, on_host.unwrap_or(&copy)))?,
                    reason,
                )
            }
        };
        let etag = response
            .header("etag")
            .ok_or(Error::Protocol("an upload has no ETag"))?
            .into();
        Ok(Moved {
            bytes: self.range.len(),
            etag,
            checksum,
            fallback,
            ..Moved::default()
        })
    }

    fn read_body(&self, response: &mut Response<'_>) -> Result<usize, Error> {
        if let Some(gpu) = self.memory.gpu() {
            let mut copy = vec![0; self.range.len()];
            let bytes = response.read_into(&mut copy)?;
            return gpu.write(self.range.start, &copy[..bytes]).map(|()| bytes);
        }
        // SAFETY: a part that is downloaded into has its range alone.
        response.read_into(unsafe { self.memory.span_mut(self.range.clone()) }.expect("it is on the host"))
    }

    /// Fills the part, which is not empty, from `offset` of the object on, or as far as the object goes.
    pub fn download(&self, request: Request, offset: u64) -> Result<Moved, Error> {
        let last = offset.checked_add(self.range.len() as u64 - 1).ok_or(Error::BadRange)?;
        let request = request.header("range", format!("bytes={offset}-{last}"));
        let client = &self.memory.client;
        let is_by_rdma = matches!(client.route, Route::Rdma(_));
        let check = client
            .config
            .download_check
            .scope(self.memory.gpu().is_some())
            .filter(|_| is_by_rdma);
        let mut unchecked_bytes = 0;
        let (response, bytes, fallback) = match self.offer(&request, check)? {
            Attempt::Moved(response, bytes) => {
                if is_by_rdma {
                    unchecked_bytes = bytes as u64 - checked_bytes(&response, check, bytes as u64);
                }
                (response, bytes, None)
            }
            Attempt::Declined(reason, with_body) => {
                let mut with_body = with_body.filter(|response| response.number("content-length") > Some(0));
                with_retries(|| {
                    let mut response = with_body
                        .take()
                        .map_or_else(|| self.memory.client.http.send(&request, &[]), Ok)?;
                    self.read_body(&mut response)
                        .map(|bytes| (response, bytes, reason.clone()))
                })?
            }
        };
        let named = response
            .header("content-range")
            .and_then(|text| text.strip_prefix(&format!("bytes {offset}-")));
        let total = named.and_then(|rest| rest.split_once('/')?.1.parse::<u64>().ok());
        let total = total.filter(|total| {
            total.checked_sub(offset).map(|left| left.min(self.range.len() as u64)) == Some(bytes as u64)
        });
        let total = total.ok_or(Error::Protocol("it moved another range than was asked for"))?;
        let etag = response.header("etag").unwrap_or_default().into();
        Ok(Moved {
            bytes,
            etag,
            checksum: None,
            total,
            fallback,
            unchecked_bytes,
        })
    }
}
