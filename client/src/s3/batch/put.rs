//! Putting many values.

use crc_fast::{CrcAlgorithm, Digest};
use kantele_batch::{Done, Entry, Kind};

use super::request::{BatchRequest, Item};
use super::rounds::{BatchCall, Plan, Results, Way, alone};
use super::values::Put;
use crate::s3::error::Error;
use crate::s3::memory::{Span, gather, total_bytes};
use crate::s3::transfer::{Attempt, Delivery, Report, UploadSource, exchange, upload};
use crate::s3::transport::PayloadRoute;

impl Put<'_> {
    fn entry(&self, checksum: Option<u64>) -> Entry<'_> {
        Entry {
            key: self.key.as_bytes(),
            checksum,
            ..Entry::default()
        }
    }

    /// The value's CRC64NVME, unless some of it is on a GPU.
    fn checksum(&self) -> Result<Option<u64>, Error> {
        let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
        for piece in &self.pieces {
            let Some(bytes) = piece.on_host()? else { return Ok(None) };
            digest.update(bytes);
        }
        Ok(Some(digest.finalize()))
    }
}

/// Nothing lies between the two ends of shared memory that could spoil a byte, so it needs no checksum.
fn sends_checksums(call: &BatchCall<'_>) -> bool {
    call.link.config.sends_checksums && !matches!(call.link.route, PayloadRoute::Shm { .. })
}

/// Puts one value by plain requests.
pub fn put_one(call: &BatchCall<'_>, put: Put<'_>) -> Result<Report, Error> {
    put.pieces
        .iter()
        .try_for_each(|span| span.memory().check_usable_with(call.link))?;
    let object = call.object(put.key)?.with_checksums(sends_checksums(call));
    upload(&object, UploadSource::pieces(put.pieces))
}

pub fn put_many(call: &BatchCall<'_>, puts: Vec<Put<'_>>) -> Results<Report> {
    let mut plan = Plan::new(call, puts.len())?;
    for put in &puts {
        plan.add(&put.entry(None), put.pieces.iter())?;
    }
    plan.finish().run(call, puts, |way, mut puts| match way {
        Way::Plain => alone(put_one(call, puts.remove(0))),
        Way::Direct => put_directly(call, &puts),
        Way::Staged => put_through_staging(call, &puts),
    })
}

fn put_through_staging(call: &BatchCall<'_>, puts: &[Put<'_>]) -> Results<Report> {
    let pieces = || puts.iter().flat_map(|put| &put.pieces);
    let room = total_bytes(pieces());
    call.staging.lend(room, pieces().find_map(Span::gpu), |staging| {
        let mut unfilled = staging.as_mut_slice().expect("staging is on the host");
        for put in puts {
            let space = unfilled.split_off_mut(..total_bytes(&put.pieces));
            gather(&put.pieces, space.expect("there is room for all"))?;
        }
        let whole = Span::new(staging, ..room)?;
        let mut unused = whole.via(call.link);
        let mut stand_ins = Vec::with_capacity(puts.len());
        for put in puts {
            let pieces = vec![unused.take_front(total_bytes(&put.pieces))];
            stand_ins.push(Put { pieces, key: put.key });
        }
        put_directly(call, &stand_ins)
    })
}

fn put_directly(call: &BatchCall<'_>, puts: &[Put<'_>]) -> Results<Report> {
    let link = call.link;
    let mut items = Vec::with_capacity(puts.len());
    for put in puts {
        let checksum = if sends_checksums(call) { put.checksum()? } else { None };
        items.push(Item::new(put.entry(checksum), put.pieces.iter()));
    }
    let kind = Kind::Put;
    let request = BatchRequest { call, kind, items };
    let windows = request.prepare_windows()?;
    let delivery = exchange(link, &windows, |offers| {
        request.send_with_tokens(&windows, offers, None).map(Attempt::Moved)
    })?;
    let (outcomes, fallback) = match delivery {
        Delivery::ByWindow(outcomes) => (outcomes, None),
        Delivery::NeedsBody { fallback_reason, .. } => (request.call_with_bodies()?, fallback_reason),
    };

    let report_of = |item: &Item<'_>, done: Option<Done<'_>>| match done {
        Some(done) if done.moved_bytes == item.bytes() => Ok(Report {
            bytes: done.moved_bytes,
            object_bytes: done.moved_bytes,
            etag: done.etag.into(),
            fallback: fallback.clone(),
            unchecked_bytes: 0,
        }),
        _ => Err(Error::Protocol("it stored another number of bytes than it was given")),
    };
    let outcomes = request.items.iter().zip(outcomes.decode()?);
    Ok(outcomes.map(|(item, outcome)| report_of(item, outcome?)).collect())
}
