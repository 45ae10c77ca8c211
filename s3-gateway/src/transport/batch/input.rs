//! Reading a batch's request.
//!
//! Invariants:
//! - A batch beyond the limits is refused before its body is read.
//! - Once a read of the body has failed, all later ones fail alike.
//! - The reservation covers the manifest and all that is kept for each key, until the answer has been made.

use std::pin::pin;

use bytes::Bytes;
use futures_util::future::{Either, select};
use kantele_batch::limits::{KEYS_MAX, MANIFEST_BYTES_MAX, OUTCOME_BYTES_MAX};
use kantele_batch::{Kind, names};
use kantele_runtime::{Device, to_usize};
use sha2::{Digest, Sha256};

use crate::budget::Charge;
use crate::context::Context;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::request::{KEY_BYTES_MAX, Request};
use crate::transport::body::{RequestBody, until_overdue};

/// What is kept for one key: its entry, its object or its change, its error, and its outcome.
const BYTES_PER_KEY: usize = 512 + OUTCOME_BYTES_MAX;
/// What the values of a put that are under way can carry on the heap.
const CARRIED_BYTES: usize = 2 << 20;

const _: () = assert!(KEYS_MAX * (KEY_BYTES_MAX + 512) <= MANIFEST_BYTES_MAX);

/// A manifest that matches its signature.
pub struct Manifest {
    pub bytes: Vec<u8>,
    pub key_count: usize,
}

/// The body of a batch's request, which is read from its start to its end.
pub struct BatchBody<'a, 'b> {
    body: &'a mut RequestBody<'b>,
    /// What has arrived, and has not been taken.
    arrived: Bytes,
    reservation: Charge,
    /// Why the body cannot be read on.
    failure: Option<S3Error>,
}

fn number_within(request: &Request, parameter: &str, limit: usize) -> Result<usize> {
    match request.number(parameter)?.map(to_usize) {
        Some(number) if number <= limit => Ok(number),
        Some(number) => Code::InvalidArgument.fail(format!("A batch's {parameter} may be {limit}, and is {number}")),
        None => Code::InvalidArgument.fail(format!("A batch needs the parameter {parameter}")),
    }
}

impl<'a, 'b> BatchBody<'a, 'b> {
    /// Reads the manifest, and returns it with the rest of the body.
    pub async fn open<D: Device>(
        context: &Context<'_, D>,
        body: &'a mut RequestBody<'b>,
        kind: Kind,
    ) -> Result<(Manifest, Self)> {
        let request = context.request;
        let key_count = number_within(request, names::KEYS, KEYS_MAX)?;
        let manifest_bytes = number_within(request, names::MANIFEST_BYTES, MANIFEST_BYTES_MAX)?;
        let signed_hash = request.parameter(names::MANIFEST_SHA256).unwrap_or_default();
        let Ok(signed_hash) = hex::decode_to_array::<_, 32>(signed_hash) else {
            return Code::InvalidArgument.fail(format!("A batch needs 64 hex digits as {}", names::MANIFEST_SHA256));
        };

        // A change has a copy of its key.
        let mut needed = 2 * manifest_bytes + key_count * BYTES_PER_KEY;
        if kind == Kind::Put {
            needed += CARRIED_BYTES;
        }
        let mut this = Self {
            body,
            arrived: Bytes::new(),
            reservation: context.reserve(needed).await?,
            failure: None,
        };
        let mut bytes = Vec::with_capacity(manifest_bytes);
        let mut hash = Sha256::new();
        let mut unread = manifest_bytes as u64;
        while let Some(data) = this.next_of(&mut unread).await? {
            hash.update(&data);
            bytes.extend_from_slice(&data);
        }
        if hash.finalize() != signed_hash {
            return Code::BadDigest.fail(format!("The manifest does not match {}", names::MANIFEST_SHA256));
        }
        Ok((Manifest { bytes, key_count }, this))
    }

    /// The next bytes of a part of the body, of which `unread` are left. A call is safe to drop and to make again.
    pub async fn next_of(&mut self, unread: &mut u64) -> Result<Option<Bytes>> {
        if *unread == 0 {
            return Ok(None);
        }
        while self.arrived.is_empty() {
            let Some(data) = self.receive().await? else {
                return Code::IncompleteBody.fail("The body is shorter than the batch says");
            };
            self.arrived = data;
        }
        let taken = self.arrived.split_to(self.arrived.len().min(to_usize(*unread)));
        *unread -= taken.len() as u64;
        Ok(Some(taken))
    }

    /// Checks that the body has ended, and so that its signature matches.
    pub async fn expect_end(&mut self) -> Result<()> {
        if !self.arrived.is_empty() || self.receive().await?.is_some() {
            return Code::IncompleteBody.fail("The body is longer than the batch says");
        }
        Ok(())
    }

    pub fn into_reservation(self) -> Charge {
        self.reservation
    }

    async fn receive(&mut self) -> Result<Option<Bytes>> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        // An empty `Bytes` still pins the connection's read buffer, which could otherwise be reused.
        self.arrived = Bytes::new();
        let overdue = pin!(until_overdue(self.reservation.hold()));
        let received = match select(pin!(self.body.next()), overdue).await {
            Either::Left((data, _)) => data,
            Either::Right(_) => {
                Code::RequestTimeout.fail("The body came slowly while other requests needed its memory")
            }
        };
        received.inspect_err(|failure| self.failure = Some(failure.clone()))
    }
}
