//! What became of each key. The answer has one outcome for each, in the manifest's order.

use crate::fields::{Fields, Malformed, put_text};
use crate::limits::{MESSAGE_BYTES_MAX, OUTCOME_BYTES_MAX};

const DONE: u8 = 0;
const MISSING: u8 = 1;
const FAILED: u8 = 2;

/// How the reading of a value in a response's body has gone. One byte for each follows the last value. Any but `Whole`
/// says that the value has been filled up with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Verdict {
    Whole = 0,
    /// The object was damaged, and its cache has evicted it.
    Missing = 1,
    /// The object fails its checksum.
    Damaged = 2,
    /// A device has failed, or the store is no longer open.
    Unreadable = 3,
}

impl Verdict {
    pub fn of_byte(byte: u8) -> Self {
        let known = [Self::Whole, Self::Missing, Self::Damaged];
        let verdict = known.into_iter().find(|&verdict| verdict as u8 == byte);
        verdict.unwrap_or(Self::Unreadable)
    }
}

/// The outcome of a key that succeeded. The fields that its kind of batch lacks have their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Done<'a> {
    pub object_bytes: u64,
    /// The bytes that have been moved, or that follow in the body.
    pub moved_bytes: u64,
    pub etag: &'a str,
    /// The digest of a download through windows, if the request asked for one.
    pub digest: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome<'a> {
    Done(Done<'a>),
    /// No object has the key.
    Missing,
    /// With the HTTP status, the S3 code and the message that a plain request would have got.
    Failed {
        status: u16,
        code: &'a str,
        message: &'a str,
    },
}

impl<'a> Outcome<'a> {
    pub fn encode(&self, output: &mut Vec<u8>) {
        let start = output.len();
        match *self {
            Self::Done(done) => {
                output.push(DONE);
                output.extend(done.object_bytes.to_le_bytes());
                output.extend(done.moved_bytes.to_le_bytes());
                put_text(output, done.etag);
                put_text(output, done.digest);
            }
            Self::Missing => output.push(MISSING),
            Self::Failed { status, code, message } => {
                output.push(FAILED);
                output.extend(status.to_le_bytes());
                put_text(output, code);
                put_text(output, &message[..message.floor_char_boundary(MESSAGE_BYTES_MAX)]);
            }
        }
        debug_assert!(output.len() - start <= OUTCOME_BYTES_MAX);
    }

    /// Decodes the outcome at the start of the input, and moves the input past it.
    pub fn decode(input: &mut &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(input);
        let outcome = match fields.u8()? {
            DONE => Self::Done(Done {
                object_bytes: fields.u64()?,
                moved_bytes: fields.u64()?,
                etag: fields.text("ETag")?,
                digest: fields.text("digest")?,
            }),
            MISSING => Self::Missing,
            FAILED => Self::Failed {
                status: fields.u16()?,
                code: fields.text("code")?,
                message: fields.text("message")?,
            },
            _ => return Err(Malformed::BadField("kind of outcome")),
        };
        *input = fields.0;
        Ok(outcome)
    }
}
