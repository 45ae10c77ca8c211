//! Getting many values.
//!
//! Invariants:
//! - A key's report has been checked to count exactly the bytes that its range and its object have in common.

use kantele_batch::{Done, Entry, Kind, Verdict};
use kantele_token::receipt::Scope;

use super::request::{BatchRequest, Item, Outcomes};
use super::rounds::{BatchCall, Plan, Results, Way, alone};
use super::values::Get;
use crate::s3::error::Error;
use crate::s3::http::with_retries;
use crate::s3::limits::to_usize;
use crate::s3::memory::{SpanMut, scatter, total_bytes};
use crate::s3::transfer::{
    Attempt, Delivery, DownloadSink, Report, digest, download, exchange, scope_of_check, unchecked_bytes,
};

/// A device reads straight into staging memory only at multiples of this.
const PAGE_BYTES: usize = 4096;

impl Get<'_> {
    fn entry(&self) -> Entry<'_> {
        Entry {
            key: self.key.as_bytes(),
            offset: self.offset,
            etag: self.etag,
            checksum: None,
        }
    }

    fn bytes(&self) -> usize {
        total_bytes(self.spans())
    }
}

/// Gets one value by plain requests.
pub fn get_one(call: &BatchCall<'_>, get: Get<'_>) -> Result<Report, Error> {
    get.spans()
        .try_for_each(|span| span.memory().check_usable_with(call.link))?;
    let object = call.object(get.key)?.of_version(get.etag);
    download(&object, get.offset, DownloadSink::pieces(get.pieces))
}

fn get_one_if_there(call: &BatchCall<'_>, get: Get<'_>) -> Result<Option<Report>, Error> {
    match get_one(call, get) {
        Err(error) if error.is_missing_key() => Ok(None),
        result => result.map(Some),
    }
}

pub fn get_many(call: &BatchCall<'_>, gets: Vec<Get<'_>>) -> Results<Option<Report>> {
    let mut plan = Plan::new(call, gets.len())?;
    for get in &gets {
        plan.add(&get.entry(), get.spans())?;
    }
    plan.finish().run(call, gets, |way, mut gets| match way {
        Way::Plain => alone(get_one_if_there(call, gets.remove(0))),
        Way::Direct => get_directly(call, &mut gets),
        Way::Staged => get_through_staging(call, &mut gets),
    })
}

fn get_through_staging(call: &BatchCall<'_>, gets: &mut [Get<'_>]) -> Results<Option<Report>> {
    let padding_before = |offset: usize, bytes: usize| match bytes {
        ..PAGE_BYTES => 0,
        _ => offset.next_multiple_of(PAGE_BYTES) - offset,
    };
    let mut places = Vec::with_capacity(gets.len());
    let mut room = 0;
    for bytes in gets.iter().map(Get::bytes) {
        let padding = padding_before(room, bytes);
        places.push((padding, bytes));
        room += padding + bytes;
    }
    let gpu = gets.iter().flat_map(Get::spans).find_map(|span| span.gpu());
    call.staging.lend(room, gpu, |staging| {
        let mut whole = SpanMut::new(staging, ..room)?;
        let mut unused = whole.via(call.link);
        let mut stand_ins = Vec::with_capacity(gets.len());
        for (get, &(padding, bytes)) in gets.iter().zip(&places) {
            unused.take_front(padding);
            stand_ins.push(Get {
                pieces: vec![unused.take_front(bytes)],
                ..*get
            });
        }
        let results = get_directly(call, &mut stand_ins)?;
        for ((get, stand_in), result) in gets.iter_mut().zip(&stand_ins).zip(&results) {
            if let Ok(Some(report)) = result {
                let staged = stand_in.pieces[0].as_span().on_host()?.expect("staging is on the host");
                scatter(&staged[..to_usize(report.bytes)], &mut get.pieces)?;
            }
        }
        Ok(results)
    })
}

fn request_for<'a>(call: &'a BatchCall<'a>, gets: &'a [Get<'a>]) -> BatchRequest<'a> {
    BatchRequest {
        call,
        kind: Kind::Get,
        items: gets.iter().map(|get| Item::new(get.entry(), get.spans())).collect(),
    }
}

fn get_directly(call: &BatchCall<'_>, gets: &mut [Get<'_>]) -> Results<Option<Report>> {
    let request = request_for(call, gets);
    let windows = request.prepare_windows()?;
    let check = scope_of_check(call.link, windows.iter().any(|window| window.gpu().is_some()));
    let delivery = exchange(call.link, &windows, |offers| {
        let outcomes = request.send_with_tokens(&windows, offers, check)?;
        judge_outcomes(&request, &outcomes, check)
    })?;
    match delivery {
        Delivery::ByWindow(results) => Ok(results),
        Delivery::NeedsBody { fallback_reason, .. } => {
            let mut results = with_retries(|| get_in_body(call, gets))?;
            for report in results.iter_mut().flatten().flatten() {
                report.fallback.clone_from(&fallback_reason);
            }
            Ok(results)
        }
    }
}

fn report_of(done: Done<'_>, offset: u64, room: u64) -> Result<Report, Error> {
    let bytes_left = done.object_bytes.checked_sub(offset);
    if bytes_left.map(|bytes| bytes.min(room)) != Some(done.moved_bytes) {
        return Err(Error::Protocol("it moved another range than was asked for"));
    }
    Ok(Report {
        bytes: done.moved_bytes,
        object_bytes: done.object_bytes,
        etag: done.etag.into(),
        ..Report::default()
    })
}

type Reports = Vec<Result<Option<Report>, Error>>;

/// Tells what the outcomes of a request with tokens mean for its pieces.
fn judge_outcomes(
    request: &BatchRequest<'_>,
    outcomes: &Outcomes,
    check: Option<Scope>,
) -> Result<Attempt<'static, Reports>, Error> {
    let mut results = Vec::with_capacity(request.items.len());
    for (item, outcome) in request.items.iter().zip(outcomes.decode()?) {
        let Ok(Some(done)) = outcome else {
            results.push(outcome.map(|_| None));
            continue;
        };
        let mut report = report_of(done, item.entry.offset, item.bytes())?;
        if let Some(scope) = check
            && digest(&item.pieces, scope, report.bytes)? != done.digest
        {
            return Ok(Attempt::NotArrived);
        }
        report.unchecked_bytes = unchecked_bytes(request.call.link, check, report.bytes);
        results.push(Ok(Some(report)));
    }
    Ok(Attempt::Moved(results))
}

fn get_in_body(call: &BatchCall<'_>, gets: &mut [Get<'_>]) -> Results<Option<Report>> {
    let (outcomes, mut response) = request_for(call, gets).send_with_bodies(call)?;
    let mut results = Vec::with_capacity(gets.len());
    for (get, outcome) in gets.iter_mut().zip(outcomes.decode()?) {
        let Ok(Some(done)) = outcome else {
            results.push(outcome.map(|_| None));
            continue;
        };
        let report = report_of(done, get.offset, get.bytes() as u64)?;
        let mut unread = to_usize(report.bytes);
        for piece in &mut get.pieces {
            let bytes = unread.min(piece.len());
            piece.fill_with(bytes, |space| response.read_exact(space))?;
            unread -= bytes;
        }
        results.push(Ok(Some(report)));
    }

    let is_sent = |result: &Result<Option<Report>, Error>| matches!(result, Ok(Some(_)));
    let mut verdicts = vec![0; results.iter().filter(|result| is_sent(result)).count()];
    response.read_exact(&mut verdicts)?;
    response.finish()?;
    let sent = results.iter_mut().filter(|result| is_sent(result));
    for (result, verdict) in sent.zip(verdicts) {
        *result = match Verdict::of_byte(verdict) {
            Verdict::Whole => continue,
            Verdict::Missing => Ok(None),
            Verdict::Damaged => Err(unread("the stored data fails its checksum")),
            Verdict::Unreadable => Err(unread("the stored data could not be read")),
        };
    }
    Ok(results)
}

/// The error for a value that broke off in a response's body.
fn unread(cause: &str) -> Error {
    Error::Service {
        status: 500,
        code: "InternalError".into(),
        message: format!("{cause}; the target's log says where"),
    }
}
