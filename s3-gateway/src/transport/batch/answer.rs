//! Making a batch's response.

use kantele_batch::{Done, Outcome, names};
use kantele_runtime::Device;

use super::values::{OutgoingValue, stream_values};
use crate::budget::Charge;
use crate::context::Context;
use crate::http::{BodyPiece, Response, ResponseBody};
use crate::protocol::error::{Code, S3Error};

/// The outcomes of a batch's first keys.
#[derive(Default)]
pub struct Answer {
    outcomes: Vec<u8>,
}

impl Answer {
    pub fn add_done(&mut self, done: Done<'_>) {
        Outcome::Done(done).encode(&mut self.outcomes);
    }

    pub fn add_error(&mut self, error: &S3Error) {
        if error.code == Code::NoSuchKey {
            return Outcome::Missing.encode(&mut self.outcomes);
        }
        let outcome = Outcome::Failed {
            status: error.code.status().as_u16(),
            code: &format!("{:?}", error.code),
            message: &error.message,
        };
        outcome.encode(&mut self.outcomes);
    }

    fn head(&self) -> Response {
        Response::ok().with(names::OUTCOME_BYTES, self.outcomes.len())
    }

    pub fn into_response(self) -> Response {
        let head = self.head();
        head.with_body(ResponseBody::whole(BodyPiece::heap(self.outcomes, None)))
    }

    /// The response in whose body the values follow the outcomes. The reservation covers their list.
    pub fn into_response_with<D: Device>(
        self,
        context: &Context<'_, D>,
        values: Vec<OutgoingValue>,
        reservation: Charge,
    ) -> Response {
        if values.is_empty() {
            return self.into_response();
        }
        // Each value has a verdict of one byte.
        let value_bytes: u64 = values.iter().map(|value| value.bytes() + 1).sum();
        let bytes = self.outcomes.len() as u64 + value_bytes;
        let head = self.head();
        let rest = stream_values(context, values, reservation);
        head.with_body(ResponseBody::streamed(
            bytes,
            BodyPiece::heap(self.outcomes, None),
            rest,
        ))
    }
}
