//! Responses whose body is an XML document.
//!
//! A long document is written in pieces, a piece to a turn. All pieces are written before the response's head, which
//! needs their length. They are kept as far as the budget has memory to spare. The others are dropped, and written
//! again when the client is ready for them. So a long answer neither waits for memory nor fails for lack of it.
//!
//! Rows that are to be written again are kept until the answer ends. So a client that does not read a listing pins its
//! objects, up to 1,000, until the idle time-out: if they are deleted meanwhile, their space is not free before then.
//!
//! Invariants:
//! - A row has the same text each time that it is written.
//! - Outside the budget's spare memory, a response holds only a few pieces, which its connection's charge covers.

use std::rc::Rc;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use kantele_runtime::yield_now;

use crate::budget::Charge;
use crate::http::{BodyPiece, Connection, CutShort, Hurry, Response, ResponseBody};
use crate::protocol::error::{Result, S3Error};
use crate::protocol::xml::{Xml, legible};

/// The memory that a piece starts with.
const PIECE_BYTES: usize = 16 << 10;
/// A piece ends once it has this much, so that its last row usually still fits.
const PIECE_BYTES_ENOUGH: usize = PIECE_BYTES - (2 << 10);
/// A piece also ends after this many rows, since a short row can take long to write.
const ROWS_PER_PIECE_MAX: usize = 100;

fn response_with(status: StatusCode, body: ResponseBody) -> Response {
    Response::new(status)
        .with("content-type", "application/xml")
        .with_body(body)
}

fn whole_body(document: &mut Xml) -> ResponseBody {
    ResponseBody::whole(BodyPiece::text(document.finish(), None))
}

/// The response that holds a short document.
pub fn xml_response(document: &mut Xml) -> Response {
    response_with(StatusCode::OK, whole_body(document))
}

pub fn error_response(error: &S3Error, request_id: &str) -> Response {
    let mut document = Xml::new("Error");
    document
        .field("Code", format_args!("{:?}", error.code))
        .field("Message", legible(&error.message))
        .field("RequestId", request_id);
    for (tag, value) in &error.details {
        document.field(tag, legible(value));
    }
    let response = response_with(error.code.status(), whole_body(&mut document));
    match &error.header {
        Some((name, value)) => response.with(name, value),
        None => response,
    }
}

/// The long part of a document: entries that can be written one by one, any number of times.
pub struct Rows<F> {
    count: usize,
    write_row: F,
    /// Covers what `write_row` owns, if that is more than a connection's own charge covers.
    reservation: Option<Charge>,
}

impl<F: Fn(&mut Xml, usize) -> Result<()> + 'static> Rows<F> {
    /// `write_row` writes the row with an index below `count`.
    pub fn new(count: usize, write_row: F) -> Self {
        Self {
            count,
            write_row,
            reservation: None,
        }
    }

    /// Keeps a reservation for as long as the rows.
    pub fn holding(self, reservation: Option<Charge>) -> Self {
        Self { reservation, ..self }
    }

    /// Writes rows from `next` on until the piece is full, and advances `next`.
    fn write_piece(&self, piece: &mut Xml, next: &mut usize) -> Result<()> {
        let end = self.count.min(*next + ROWS_PER_PIECE_MAX);
        while *next < end && piece.bytes() < PIECE_BYTES_ENOUGH {
            (self.write_row)(piece, *next)?;
            *next += 1;
        }
        Ok(())
    }

    /// Lets other tasks run, and then writes the piece that starts at `next`.
    async fn next_piece(&self, next: &mut usize) -> Result<String> {
        yield_now().await;
        let mut piece = Xml::fragment(PIECE_BYTES);
        self.write_piece(&mut piece, next)?;
        Ok(piece.take())
    }
}

/// The rows whose pieces could not be kept.
struct Unkept<F> {
    rows: Rows<F>,
    next: usize,
    /// Present if the rows hold a reservation, which a slow client must not keep from others.
    _hurry: Option<Hurry>,
}

/// The response that holds what `document` has so far, then the rows, and then what `write_end` adds.
pub async fn long_xml_response<F: Fn(&mut Xml, usize) -> Result<()> + 'static>(
    connection: &Rc<Connection>,
    mut document: Xml,
    rows: Rows<F>,
    write_end: impl FnOnce(&mut Xml),
) -> Result<Response> {
    let mut next = 0;
    rows.write_piece(&mut document, &mut next)?;
    if next == rows.count {
        write_end(&mut document);
        return Ok(xml_response(&mut document));
    }
    let first = document.take();
    write_end(&mut document);
    let last = document.finish();

    let mut bytes = first.len() + last.len();
    let mut kept = Vec::new();
    let mut first_unkept_row = None;
    while next < rows.count {
        let first_row = next;
        let text = rows.next_piece(&mut next).await?;
        bytes += text.len();
        if first_unkept_row.is_none() {
            match connection.budget().charge_spare(text.capacity()) {
                Ok(charge) => kept.push(Ok(BodyPiece::text(text, Some(charge)))),
                Err(_) => first_unkept_row = Some(first_row),
            }
        }
    }

    let unkept = first_unkept_row.map(|next| Unkept {
        _hurry: rows.reservation.as_ref().map(|charge| connection.hurry(charge.hold())),
        rows,
        next,
    });
    let rest = stream::iter(kept)
        .chain(stream::try_unfold(unkept, write_again))
        .chain(stream::iter([Ok(BodyPiece::text(last, None))]));
    let body = ResponseBody::streamed(bytes as u64, BodyPiece::text(first, None), rest);
    Ok(response_with(StatusCode::OK, body))
}

/// Writes the next piece that was not kept. Returns it with the rows that are left, or `None` at the end.
async fn write_again<F: Fn(&mut Xml, usize) -> Result<()> + 'static>(
    unkept: Option<Unkept<F>>,
) -> Result<Option<(BodyPiece, Option<Unkept<F>>)>, CutShort> {
    let Some(mut unkept) = unkept else { return Ok(None) };
    let text = unkept.rows.next_piece(&mut unkept.next).await.map_err(|_| CutShort)?;
    let has_more = unkept.next < unkept.rows.count;
    Ok(Some((BodyPiece::text(text, None), has_more.then_some(unkept))))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 rows of this size the first piece has.
    fn rows_in_a_piece(row_bytes: usize) -> usize {
        let rows = Rows::new(1000, move |xml, _| {
            xml.text("x".repeat(row_bytes));
            Ok(())
        });
        let mut next = 0;
        rows.write_piece(&mut Xml::fragment(PIECE_BYTES), &mut next).unwrap();
        next
    }

    #[test]
    fn a_piece_is_bounded_in_rows_and_in_bytes_and_always_makes_progress() {
        assert_eq!(rows_in_a_piece(1), ROWS_PER_PIECE_MAX);
        assert_eq!(rows_in_a_piece(1024), PIECE_BYTES_ENOUGH / 1024);
        assert_eq!(rows_in_a_piece(2 * PIECE_BYTES), 1);
    }
}
