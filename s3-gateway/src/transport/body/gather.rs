//! Keeping a whole request body in memory, within the budget.
//!
//! Invariants:
//! - A body that needs more than [`MEMORY_COVERED`] is charged for before it is read any further.
//! - A slow client loses that charge when the budget wants it back.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, select};
use kantele_runtime::{sleep, to_usize};

use super::request_body::RequestBody;
use crate::budget::{Charge, Hold};
use crate::context::Errand;
use crate::protocol::error::{Code, Result};

/// A connection's own charge covers a body that needs this much memory.
const MEMORY_COVERED: usize = 64 << 10;
const OVERDUE_RECHECK: Duration = Duration::from_secs(1);

pub struct GatherLimits {
    pub bytes_max: usize,
    /// How much memory a body of some length needs, with all that will be made from it.
    pub memory_for: fn(usize) -> usize,
}

pub struct Gathered {
    pub bytes: Bytes,
    /// Covers the bytes and what is made from them, so it must be kept for as long as those are.
    pub reservation: Option<Charge>,
}

/// Reads the whole body. Returns `None` if it is longer than the limit.
pub async fn gather(
    errand: &Errand<'_>,
    body: &mut RequestBody<'_>,
    limits: &GatherLimits,
) -> Result<Option<Gathered>> {
    let announced = body.length.map(to_usize);
    if announced.is_some_and(|length| length > limits.bytes_max) {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    let memory_needed = |bytes: &Vec<u8>| (limits.memory_for)(announced.unwrap_or(bytes.len()));
    while memory_needed(&bytes) <= MEMORY_COVERED {
        let Some(data) = body.next().await? else {
            return Ok(Some(Gathered {
                bytes: bytes.into(),
                reservation: None,
            }));
        };
        bytes.extend_from_slice(&data);
    }

    let reservation = match announced {
        Some(_) => errand.reserve(memory_needed(&bytes)).await?,
        None => errand.budget().charge_stream(errand.client(), memory_needed(&bytes))?,
    };
    let overdue = pin!(until_overdue(reservation.hold()));
    // Growing step by step would copy megabytes in one turn. Pages that no byte reaches cost nothing.
    bytes.reserve_exact(announced.unwrap_or(limits.bytes_max) - bytes.len());
    let rest = pin!(gather_rest(body, bytes, reservation, limits));
    match select(rest, overdue).await {
        Either::Left((gathered, _)) => gathered,
        Either::Right(_) => Code::RequestTimeout.fail("The body came slowly while other requests needed its memory"),
    }
}

async fn gather_rest(
    body: &mut RequestBody<'_>,
    mut bytes: Vec<u8>,
    mut reservation: Charge,
    limits: &GatherLimits,
) -> Result<Option<Gathered>> {
    while let Some(data) = body.next().await? {
        let length = bytes.len() + data.len();
        if length > limits.bytes_max {
            return Ok(None);
        }
        // Only a body that did not announce its length outgrows its reservation.
        reservation.grow_to((limits.memory_for)(length))?;
        bytes.extend_from_slice(&data);
    }
    Ok(Some(Gathered {
        bytes: bytes.into(),
        reservation: Some(reservation),
    }))
}

/// Returns when the budget wants a reservation back from a client that is slow.
pub async fn until_overdue(hold: Hold) {
    while !hold.is_overdue() {
        sleep(OVERDUE_RECHECK).await;
    }
}
