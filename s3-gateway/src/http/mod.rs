//! HTTP/1.1 by hyper, on our executor. It knows neither S3 nor the store: a [`Handler`] answers its requests.
//!
//! A connection goes from `listener` to `serve`, which runs hyper over a `stream`, which wraps a `socket`. Those
//! to other targets are `outbound`.

mod connection;
mod handler;
mod listener;
mod outbound;
mod response;
mod serve;
mod socket;
mod strangers;
mod stream;
mod tls;

pub use connection::{Connection, Hurry};
pub use handler::{Handler, HangUp, Server};
pub use listener::{ListenError, Listener};
pub use outbound::{Dialler, Outbound, OutboundBody};
pub use response::{BodyPiece, CutShort, Response, ResponseBody};
#[cfg(test)]
pub use serve::REQUEST_STATE_BYTES;
pub use strangers::Strangers;
pub use tls::{TlsError, read_pem};
